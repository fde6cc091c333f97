"""The forward kernel, for prefill and for decode, which packs a group's heads into a tile and may split the keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ....ir.dtypes import DType
from ..config import LANES
from ..plan import Program
from . import blocks, tiles
from .evaluate import Scope, defined
from .softmax import State, dropped, merged, shifted_exp
from .tiles import Fetched, Grid, Step, Tile, matmul
from .walk import classify, walk_of

DTYPES = {DType.FLOAT32: jnp.float32, DType.BFLOAT16: jnp.bfloat16, DType.FLOAT16: jnp.float16}


class _Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    inputs: Sequence[Any]


class _Results(NamedTuple):
    out: Any  # with several splits, each one's `weighted`
    statistics: Any | None  # `row_max` in a row's first lane, and `row_sum` in the others


@functools.partial(jax.jit, static_argnums=0)
def run(program: Program, q: Array, k: Array, v: Array, tensors: Sequence[Array]) -> tuple[Array, Array]:
    """The result, and the row outputs."""
    spec, shape = program.spec, (*q.shape[:4], v.shape[4])
    q, k, v = map(tiles.as_operand, (q, k, v))
    state: State | None
    if blocks.is_needed(program):
        out, state = None, blocks.forward(program, q, k, v, tensors)
    else:
        out, state = _by_kernel(program, q, k, v, tensors)
    scope = Scope.of_rows(shape, tensors).given(**state._asdict() if state else {})
    out = jnp.broadcast_to(scope(spec.output), shape) if out is None else out
    rows = [jnp.broadcast_to(scope(expr), (*shape[:4], 1)) for expr in spec.row_outputs]
    return out.astype(DTYPES[spec.dtype]), jnp.concatenate([jnp.zeros((*shape[:4], 0), jnp.float32), *rows], -1)


def _by_kernel(
    program: Program, q: Array, k: Array, v: Array, tensors: Sequence[Array]
) -> tuple[Array | None, State | None]:
    """The result if the kernel finishes it, and the state if anything needs that."""
    tiling, splits = program.tiling, program.tiling.config.splits
    walk = walk_of(classify(program.mask, tiling, tensors), program.mask, tiling)
    heads = *q.shape[:2], tiling.groups

    def locate(batch: Array, head: Array, group: Array, row_tile: Array, split: Array, step: Array, table: Any) -> Step:
        visit = walk.visit(table, (batch, head, group, row_tile), step, split)
        return Step(batch, head, group, row_tile, visit.tile, visit.is_active, visit.is_masked, split)

    def result(width: int, dtype: Any) -> Fetched:
        one = tiles.by_rows(jax.ShapeDtypeStruct((*heads, tiling.rows, width), dtype), tiling)
        whole = jax.ShapeDtypeStruct((splits, *one.array.shape), dtype)
        return Fetched(whole, (None, *one.block), lambda at: (at.split, *one.position(at)))

    is_narrow = splits == 1 and program.spec.dtype is DType.BFLOAT16
    found = tiles.launch(
        tiling.config.variant,
        functools.partial(_kernel, program),
        Grid((*heads, tiling.row_tiles, splits), (walk.steps,), walk.table, locate),
        _Operands(
            tiles.by_rows(q.reshape(*heads, tiling.rows, -1), tiling),
            tiles.by_keys(k, tiling),
            tiles.by_keys(v, tiling),
            tiles.inputs_of(program.source, tiling, tensors),
        ),
        _Results(
            result(v.shape[4], jnp.bfloat16 if is_narrow else jnp.float32),
            result(LANES, jnp.float32) if splits > 1 or program.spec.row_outputs else None,
        ),
        State(*(tiles.float32_scratch(tiling.config.rows, width) for width in (1, 1, v.shape[4]))),
    )
    out, statistics = jax.tree.map(lambda x: x.reshape(splits, *q.shape[:4], -1), found)
    if statistics is None:
        return out[0], None
    parts = State(statistics[..., :1], statistics[..., 1:2], out)
    return (out[0], State(*(part[0] for part in parts))) if splits == 1 else (None, merged(parts))


def _kernel(
    program: Program, at: Step, is_first: Array, is_last: Array, given: _Operands, results: _Results, state: State
) -> None:
    spec, tiling, site = program.spec, program.tiling, defined(program.source.text)
    inputs = list(zip(program.source.inputs, given.inputs, strict=True))
    keys = tiling.sizes.key

    @pl.when(is_first)
    def start() -> None:
        for ref, number in zip(state, (-math.inf if spec.has_softmax else 0.0, 0.0, 0.0), strict=True):
            ref[...] = jnp.full(ref.shape, number, jnp.float32)

    def attend(is_masked: bool) -> None:
        v = tiles.zero_padded(given.v[...], at.key_tile, keys) if is_masked else given.v[...]
        if spec.latent:
            width = v.shape[1]
            dots = matmul(given.q[:, :width], v, (1, 1)) + matmul(given.q[:, width:], given.k[...], (1, 1))
        else:
            dots = matmul(given.q[...], given.k[...], (1, 1))
        tile = Tile(dots.shape, at, tiling, inputs, dots)
        scores = tile.filled(site.masked(tile) if is_masked else getattr(site, "unmasked", site.masked)(tile))
        if is_masked and keys % tiling.config.keys:
            scores = jnp.where(tile.key < keys, scores, -math.inf if spec.has_softmax else 0.0)
        weights, scale = scores, 1.0
        if spec.has_softmax:
            before = state.row_max[...]
            state.row_max[...] = row_max = jnp.maximum(before, scores.max(1, keepdims=True))
            weights, scale = shifted_exp(scores, row_max), shifted_exp(before, row_max)
        state.row_sum[...] = state.row_sum[...] * scale + weights.sum(1, keepdims=True)
        weights = dropped(weights, spec.dropout_mask and site.dropout_mask(tile))
        state.weighted[...] = state.weighted[...] * scale + matmul(weights, v, (1, 0))

    tiles.visit_tile(at, [tiles.passes_end(at.key_tile, tiling.config.keys, keys)], attend)

    @pl.when(is_last)
    def finish() -> None:
        final = State(*(ref[...] for ref in state))
        tile = Tile(final.weighted.shape, at, tiling, inputs, state=final)
        out = site.output(tile) if tiling.config.splits == 1 else final.weighted
        results.out[...] = tile.filled(out).astype(results.out.dtype)
        if results.statistics is not None:
            lanes = lax.broadcasted_iota(jnp.int32, results.statistics.shape, 1)
            results.statistics[...] = jnp.where(lanes == 0, final.row_max, final.row_sum)
