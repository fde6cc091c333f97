"""The steps that add to dK, dV and dQ alike, as FlashAttention-2's do: five matmuls, where two kernels take seven.

They are for 16-bit operands on a GPU that multiplies from registers, where loads from shared memory set the pace. Those
are fewest if each warp takes a square of a product. Triton divides a matmul so only where it finds no other one
connected to it, by operands, results or addresses. `_apart` hides each such connection. Only speed depends on that.
"""

import triton
import triton.language as tl

from ...backward.dq_accum import add_by_atomics
from ...backward.row_stats import as_rows, load_row_stats
from ...backward.scores import Indices, recompute_weights, score_gradients
from ...backward.tiles import Inputs, Span, tile_pointers
from ...codegen.contract import Head, ScoreInputs
from ...common.coordinates import Q_LEN
from ...common.signature import Operand


@triton.jit
def _apart(x: tl.tensor) -> tl.tensor:
    """The same tile, at no cost. Triton's search ends at a transpose, and the step between two keeps them both."""
    if x.dtype.is_ptr():
        x = tl.trans(tl.trans(x).to(tl.pointer_type(tl.int16))).to(x.dtype)
    elif x.dtype == tl.int1:
        x = tl.trans(~tl.trans(~x))  # last, since Q and dO may share the result
    else:
        bits: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int16
        x = tl.trans(tl.trans(x).to(bits, bitcast=True)).to(x.dtype, bitcast=True)
    return x


@triton.jit
def _load_apart(
    operand: Operand, at: Head, span: Span, SIZE: tl.constexpr, WIDTH: tl.constexpr, GUARD: tl.constexpr
) -> tl.tensor:
    pointers = _apart(tile_pointers(operand, at, span, WIDTH))
    if GUARD or SIZE != WIDTH:
        exists = tl.arange(0, WIDTH)[None, :] < SIZE
        if GUARD:
            exists &= (span.first + span.offsets < span.length)[:, None]
        tile = tl.load(pointers, _apart(tl.broadcast_to(exists, pointers.shape)), 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def joint_step(
    sums: tl.tuple,
    owned: tl.tuple,
    inputs: Inputs,
    dq_accum: tl.tensor,
    at: Head,
    first: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """For the queries from `first` on. Returns the new dK and dV."""
    d_k, d_v = sums
    checks: tl.constexpr = tiles.needs_bounds_check
    span = Span(first, tl.arange(0, tiles.step), captured[Q_LEN])
    q = _load_apart(inputs.q, at, span, tiles.key_size, tiles.key_width, MASKED and checks)
    d_out = _load_apart(inputs.d_out, at, span, tiles.value_size, tiles.value_width, MASKED and checks)
    indices = Indices(at, (first + span.offsets)[None, :], owned.key[:, None])
    stats = as_rows(load_row_stats(inputs.row_stats, at, first + span.offsets, inputs.grid))
    dots = tl.dot(owned.k, tl.trans(q))
    weights, derivative = recompute_weights(ScoreInputs(dots), stats, indices, captured, site, checks, MASKED)
    d_weights = _apart(tl.dot(owned.v, tl.trans(d_out)))
    weights, d_scores = score_gradients(
        weights, derivative, d_weights, stats.delta, None, indices, captured, site, checks, MASKED
    )
    d_scores = tl.trans(d_scores).to(q.dtype)
    d_v = _apart(tl.dot(_apart(weights.to(d_out.dtype)), d_out, d_v))
    d_k = _apart(tl.dot(tl.trans(d_scores), q, d_k))
    add_by_atomics(dq_accum, _apart(tl.dot(d_scores, owned.k)), at, first, inputs.grid)
    return d_k, d_v
