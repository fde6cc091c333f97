"""What the kernels cannot take, by XLA in blocks of queries. Memory stays linear in the lengths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....errors import logger
from ....ir.derivatives import derivative
from ....ir.expr import SCORE, Expr
from ....ir.weights import as_computed
from ..integers import overflows
from ..plan import Program
from .evaluate import Scope
from .softmax import RowStats, State, dropped, precision_of, score_gradient, shifted_exp, weights_of

_BLOCK_SCORES, _LEAST_QUERIES, _MOST_QUERIES = 2**24, 8, 128
# In einsum, `bhg` are the batch, the head and the group, `q` and `k` the lengths, and `f` a feature.
_TIMES_TRANSPOSE, _OVER_KEYS, _OVER_QUERIES = "bhgqf,bhkf->bhgqk", "bhgqk,bhkf->bhgqf", "bhgqk,bhgqf->bhkf"


class Saved(NamedTuple):
    """What the backward pass reads."""

    q: Array
    k: Array
    v: Array
    d_out: Array
    rows: RowStats
    tensors: Sequence[Array]


class Gradients(NamedTuple):
    """Those that are wanted, in their operands' types or in float32."""

    q: Array | None
    k: Array | None
    v: Array | None
    tensors: dict[int, Array]  # by slot


def is_needed(program: Program) -> bool:
    reason = program.declined
    check_integers(program.spec.roots)
    if jax.config.jax_enable_x64 and program.source.narrows_integers:
        reason = reason or "its integers have 64 bits"
    if reason:
        logger.info("an attention is evaluated in blocks, since %s", reason)
    return reason is not None


def check_integers(roots: Iterable[Expr]) -> None:
    if overflows(*roots) and not jax.config.jax_enable_x64:
        raise NotImplementedError("this fused attention computes integers of more than 32 bits: set jax_enable_x64")


def _einsum(equation: str, left: Array, right: Array) -> Array:
    precision = precision_of(right)
    return jnp.einsum(
        equation, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


def dot_products(q: Array, k: Array) -> Array:
    return _einsum(_TIMES_TRANSPOSE, q, k[:, :, 0])


def _block_size(program: Program) -> int:
    sizes = program.tiling.sizes
    room = _BLOCK_SCORES * sizes.query // math.prod(sizes)
    return min(sizes.query, _MOST_QUERIES, max(room, _LEAST_QUERIES))


def _block(program: Program, number: Array, q: Array, k: Array, tensors: Sequence[Array]) -> Scope:
    """The last block reaches back into the one before, so that all are as long."""
    sizes, count = program.tiling.sizes, _block_size(program)
    block = Scope.of_scores(sizes, tensors).block(jnp.minimum(number * count, sizes.query - count), count)
    return block.given(dots=dot_products(block.rows_of(q), k))


def _scores(program: Program, block: Scope) -> tuple[Array, Array | None]:
    """And the dropout mask."""
    scores = jnp.broadcast_to(block(as_computed(program.spec.score)), block.leaves["dots"].shape)
    return scores, program.spec.dropout_mask and block(program.spec.dropout_mask)


def forward(program: Program, q: Array, k: Array, v: Array, tensors: Sequence[Array]) -> State:
    k = jnp.concatenate([v, k], -1) if program.spec.latent else k

    def with_block(number: Array, whole: State) -> State:
        block = _block(program, number, q, k, tensors)
        scores, dropout_mask = _scores(program, block)
        weights, row_max = scores, jnp.zeros_like(scores[..., :1])
        if program.spec.has_softmax:
            row_max = scores.max(-1, keepdims=True)
            weights = shifted_exp(scores, row_max)
        weighted = _einsum(_OVER_KEYS, dropped(weights, dropout_mask), v[:, :, 0])
        own = State(row_max, weights.sum(-1, keepdims=True), weighted)
        return jax.tree.map(lambda x, rows: lax.dynamic_update_slice_in_dim(x, rows, block.first_query, 3), whole, own)

    empty = State(*(jnp.zeros((*q.shape[:4], width), jnp.float32) for width in (1, 1, v.shape[4])))
    return lax.fori_loop(0, -(-q.shape[3] // _block_size(program)), with_block, empty)


def backward(
    program: Program, saved: Saved, loads: Sequence[Expr], operands: Sequence[bool] = (False, False, False)
) -> Gradients:
    """Of these loads, and of those of Q, K and V that are true in `operands`."""
    spec, count = program.spec, _block_size(program)

    def with_block(number: Array, totals: Gradients) -> Gradients:
        block = _block(program, number, saved.q, saved.k, saved.tensors)
        scores, dropout_mask = _scores(program, block)
        rows, d_out = RowStats(*map(block.rows_of, saved.rows)), block.rows_of(saved.d_out)
        weights = weights_of(scores, rows, spec.has_softmax)
        d_weights = dropped(dot_products(d_out, saved.v), dropout_mask)
        is_new = block.leaves["query"] >= number * count

        def through(source: Expr) -> Array:
            by_source = block(derivative(as_computed(spec.score), source).over(1.0))
            return jnp.where(is_new, score_gradient(scores, weights, d_weights, rows, by_source, spec.has_softmax), 0.0)

        d_q, d_k, d_v, d_tensors = totals.q, totals.k, totals.v, dict(totals.tensors)
        if d_q is not None:
            own = block.rows_of(d_q) + _einsum(_OVER_KEYS, through(SCORE), saved.k[:, :, 0])
            d_q = lax.dynamic_update_slice_in_dim(d_q, own, block.first_query, 3)
        if d_k is not None:
            d_k += _einsum(_OVER_QUERIES, through(SCORE), block.rows_of(saved.q))[:, :, None]
        if d_v is not None:
            d_v += _einsum(_OVER_QUERIES, jnp.where(is_new, dropped(weights, dropout_mask), 0.0), d_out)[:, :, None]
        for load in loads:
            d_tensors[load.slot] += block.scatter(load, through(load))
        return Gradients(d_q, d_k, d_v, d_tensors)

    def zeros(like: Array, is_wanted: bool = True) -> Array | None:
        return jnp.zeros(like.shape, jnp.float32) if is_wanted else None

    d_q, d_k, d_v = map(zeros, saved[:3], operands)
    empty = Gradients(d_q, d_k, d_v, {load.slot: zeros(saved.tensors[load.slot]) for load in loads})
    return lax.fori_loop(0, -(-saved.q.shape[3] // count), with_block, empty)
