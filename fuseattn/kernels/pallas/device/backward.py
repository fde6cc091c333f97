"""The backward kernels: one for dQ, one for dK and dV, and one for each load that learns.

Each recomputes the weights, and owns the sums that it stores, so their order is fixed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ....errors import logger
from ....ir.expr import Expr
from ....ir.training import row_factor
from ..plan import Program
from ..source import KernelSource
from . import blocks, tiles
from .blocks import Gradients, Saved
from .evaluate import Scope, defined
from .softmax import RowStats, dropped, score_gradient, weights_of
from .tiles import Fetched, Grid, Step, Tile, matmul
from .walk import Classes, classify, walk_of


class CoreResults(NamedTuple):
    """What the forward pass of a site's core gave, and the gradients that came back."""

    out: Array  # in float32, since `delta` needs its last bits
    statistics: Array  # `row_max` and `row_sum`
    d_out: Array
    d_sum: Array


class _Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    d_out: Any
    rows: Any  # a lane for each field of `RowStats`
    inputs: Sequence[Any]


class _Recomputed(NamedTuple):
    """A tile's share of the backward pass. All is zero past the end of either length."""

    q: Array
    k: Array
    d_out: Array
    weights: Array  # after dropout
    d_source: Array  # the gradient of the dot products, or of the load


_Term = Callable[[_Recomputed], Array]  # what a tile adds to a block of one gradient


@functools.partial(jax.jit, static_argnums=0)
def run(program: Program, q: Array, k: Array, v: Array, tensors: Sequence[Array], results: CoreResults) -> Gradients:
    d_out = results.d_out.astype(v.dtype)
    rows = _row_stats(program, tensors, results._replace(d_out=d_out))
    q, k, v, d_out = map(tiles.as_operand, (q, k, v, d_out))
    saved = Saved(q, k, v, d_out, rows, tensors)
    if blocks.is_needed(program):
        loads = [learned.load for learned in program.learned]
        return blocks.backward(program, saved, loads, (program.d_q, program.d_k, program.d_v))
    classes = classify(program.mask, program.tiling, tensors)
    d_q = _d_q(program, saved, classes) if program.d_q else None
    d_k, d_v = _d_k_and_d_v(program, saved, classes) if program.d_k or program.d_v else (None, None)
    gathered = [learned.load for learned in program.learned if learned.source is None]
    d_tensors = {}
    if gathered:
        logger.info("the gradient of a tensor that an attention gathers from is evaluated in blocks")
        d_tensors = blocks.backward(program, saved, gathered).tensors
    for learned in program.learned:
        if learned.source is not None:
            gradient = _d_load(program, saved, learned.load, learned.source, classes)
            d_tensors[learned.load.slot] = d_tensors.get(learned.load.slot, 0) + gradient
    return Gradients(d_q, d_k, d_v, d_tensors)


def _row_stats(program: Program, tensors: Sequence[Array], results: CoreResults) -> RowStats:
    out, statistics, d_out, d_sum = results
    row_max, row_sum = statistics[..., :1], statistics[..., 1:2]
    if not program.spec.has_softmax:
        return RowStats(row_max, jnp.ones_like(row_sum), -d_sum)
    factor = Scope.of_rows(out.shape, tensors).given(row_max=row_max, row_sum=row_sum)(row_factor(program.spec))
    is_idle = (row_sum == 0) | (factor == 0)
    delta = ((out * d_out.astype(jnp.float32)).sum(-1, keepdims=True) / row_sum - d_sum) / factor
    return RowStats(row_max, jnp.where(is_idle, 0.0, factor), jnp.where(is_idle, 0.0, delta))


def _d_q(program: Program, saved: Saved, classes: Classes | None) -> Array:
    tiling = program.tiling
    walk = walk_of(classes, program.mask, tiling)

    def locate(batch: Array, head: Array, group: Array, row_tile: Array, step: Array, table: Any) -> Step:
        visit = walk.visit(table, (batch, head, group, row_tile), step)
        return Step(batch, head, group, row_tile, visit.tile, visit.is_active, visit.is_masked)

    grid = Grid((*tiling.sizes[:3], tiling.row_tiles), (walk.steps,), walk.table, locate)
    sums = {"d_q": (tiles.by_rows(_like(saved.q), tiling), lambda x: matmul(x.d_source, x.k, (1, 0)))}
    return _summed("backward_dq", program, program.source, saved, grid, sums)["d_q"]


def _d_k_and_d_v(program: Program, saved: Saved, classes: Classes | None) -> tuple[Array | None, Array | None]:
    tiling = program.tiling
    walk = walk_of(classes, program.mask, tiling, by_keys=True)

    def locate(batch: Array, head: Array, key_tile: Array, group: Array, step: Array, table: Any) -> Step:
        visit = walk.visit(table, (batch, head, group, key_tile), step)
        return Step(batch, head, group, visit.tile, key_tile, visit.is_active, visit.is_masked)

    grid = Grid((*tiling.sizes[:2], tiling.key_tiles), (tiling.sizes.group, walk.steps), walk.table, locate)
    sums: dict[str, tuple[Fetched, _Term]] = {}
    if program.d_k:
        sums["d_k"] = tiles.by_keys(_like(saved.k), tiling), lambda x: matmul(x.d_source, x.q, (0, 0))
    if program.d_v:
        sums["d_v"] = tiles.by_keys(_like(saved.v), tiling), lambda x: matmul(x.weights, x.d_out, (0, 0))
    found = _summed("backward_dk_dv", program, program.source, saved, grid, sums)
    return found.get("d_k"), found.get("d_v")


def _d_load(program: Program, saved: Saved, load: Expr, source: KernelSource, classes: Classes | None) -> Array:
    """The grid's outer axes are those that the load reads. It has every tile, but computes only the visited ones."""
    tiling = program.tiling
    counts = dict(zip(tiling.sizes._fields, (*tiling.sizes[:3], tiling.row_tiles, tiling.key_tiles), strict=True))
    outer, inner = ([axis for axis in counts if (axis in load.reads) is is_read] for is_read in (True, False))
    visited = jnp.ones((1,) * 5, bool) if classes is None else classes.visited

    def locate(*point: Any) -> Step:
        *places, table = point
        at = [places[(outer + inner).index(axis)] for axis in counts]
        offset = 0
        for place, size in zip(at, visited.shape, strict=True):
            offset = offset * size + place * (size > 1)
        batch, head, group, row_tile, key_tile = at
        return Step(batch, head, group, row_tile, key_tile, is_active=table[offset] != 0, is_masked=True)

    def term(x: _Recomputed) -> Array:
        if "key" not in load.reads:
            return x.d_source.sum(1, keepdims=True)
        return x.d_source if "query" in load.reads else x.d_source.sum(0, keepdims=True)

    parallel, summed = ([counts[axis] for axis in axes] for axes in (outer, inner))
    grid = Grid(parallel, summed, visited.astype(jnp.int32).ravel(), locate)
    result = tiles.like_expression(jax.ShapeDtypeStruct(tiling.shape_of(load), jnp.float32), load, tiling)
    amounts = _summed("backward_learned", program, source, saved, grid, {"d_load": (result, term)})["d_load"]
    return Scope.of_scores(tiling.sizes, saved.tensors).scatter(load, amounts)


def _like(operand: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operand.shape, operand.dtype)


def _summed(
    name: str, program: Program, source: KernelSource, saved: Saved, grid: Grid, sums: dict[str, tuple[Fetched, _Term]]
) -> dict[str, Array]:
    """Launches a kernel that adds up each gradient's terms, in float32, along the inner axes of the grid."""
    tiling = program.tiling

    def kernel(at: Step, is_first: Array, is_last: Array, given: _Operands, results: Any, totals: Any) -> None:
        @pl.when(is_first)
        def start() -> None:
            for total in totals.values():
                total[...] = jnp.zeros(total.shape, jnp.float32)

        def add(is_masked: bool) -> None:
            recomputed = _recomputed(program, source, at, given, is_masked)
            for gradient, (_, term) in sums.items():
                totals[gradient][...] += term(recomputed)

        sides = (at.row_tile, tiling.config.rows, tiling.rows), (at.key_tile, tiling.config.keys, tiling.sizes.key)
        tiles.visit_tile(at, [tiles.passes_end(*side) for side in sides], add)

        @pl.when(is_last)
        def finish() -> None:
            for gradient, result in results.items():
                result[...] = totals[gradient][...].astype(result.dtype)

    operands = _Operands(
        tiles.by_rows(saved.q, tiling),
        tiles.by_keys(saved.k, tiling),
        tiles.by_keys(saved.v, tiling),
        tiles.by_rows(saved.d_out, tiling),
        tiles.by_rows(jnp.concatenate(saved.rows, -1), tiling),
        tiles.inputs_of(source, tiling, saved.tensors),
    )
    results = {gradient: result for gradient, (result, _) in sums.items()}
    scratch = {gradient: tiles.float32_scratch(*filter(None, result.block)) for gradient, result in results.items()}
    return tiles.launch(name, kernel, grid, operands, results, scratch)


def _recomputed(program: Program, source: KernelSource, at: Step, given: _Operands, is_masked: bool) -> _Recomputed:
    spec, tiling, site = program.spec, program.tiling, defined(source.text)
    queries, keys = tiling.rows, tiling.sizes.key
    q, k, d_out = given.q[...], given.k[...], given.d_out[...]
    if is_masked:
        q, d_out = (tiles.zero_padded(block, at.row_tile, queries) for block in (q, d_out))
        k = tiles.zero_padded(k, at.key_tile, keys)
    dots = matmul(q, k, (1, 1))
    tile = Tile(dots.shape, at, tiling, list(zip(source.inputs, given.inputs, strict=True)), dots)
    is_whole = not is_masked and hasattr(site, "unmasked")
    score, derivative = (site.unmasked, site.d_unmasked) if is_whole else (site.masked, site.d_masked)
    lanes = given.rows[...]
    rows = RowStats(*(lanes[:, lane : lane + 1] for lane in range(len(RowStats._fields))))
    dropout_mask = spec.dropout_mask and site.dropout_mask(tile)
    scores = tile.filled(score(tile))
    weights = weights_of(scores, rows, spec.has_softmax)
    d_weights = dropped(matmul(d_out, given.v[...], (1, 1)), dropout_mask)
    d_source = score_gradient(scores, weights, d_weights, rows, derivative(tile), spec.has_softmax)
    if is_masked and (queries % tiling.config.rows or keys % tiling.config.keys):
        is_inside = (tile.query < queries) & (tile.key < keys)
        weights, d_source = jnp.where(is_inside, weights, 0.0), jnp.where(is_inside, d_source, 0.0)
    return _Recomputed(q, k, d_out, dropped(weights, dropout_mask), d_source)
