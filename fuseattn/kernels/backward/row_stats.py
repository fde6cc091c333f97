"""Prepares `row_stats`: for each query, words of 32 bits that every step of the backward kernels needs.

The tensor is shaped (batch, head, group, word, padded query). The words are `delta`, `lse`, the query vectors of the
Hopper kernel, and last `origin`, such that

    P     = exp2((S - origin) * log2(e) - lse)
    delta = rowsum(P * dP) = rowsum(O * dO), for a plain softmax

With an origin of zero, `lse` is FlashAttention's log-sum-exp in base two. Beside a huge maximum that one number would
round the row's sum away, so there the maximum is the origin.

Where unmasked tiles only scale their scores, they skip the subtraction, and only two kinds of row have an origin. A
row that a finite mask hides altogether has no unmasked tiles. A row with huge scores sets the counter `HUGE_ROWS`, and
every tile of that call then counts as masked.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..common.coordinates import Q_LEN, V_DIM, aligned, head_of, rows_of
from ..common.matmul import as_multiplied
from ..common.residual import residual_places, with_residual
from ..common.signature import Operand
from ..common.softmax import LOG2_E, LOWEST
from . import arguments
from .arguments import RangeLists, RowGrid
from .schedule import list_by_ranges

HUGE = tl.constexpr(2.0**10)  # a maximum beside which the rounding of `lse` nears that of a 16-bit weight
CLAIMED_ITEMS, HUGE_ROWS, COUNTERS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(arguments.COUNTERS)
DELTA_WORD, LSE_WORD = tl.constexpr(0), tl.constexpr(1)


class RowStats(NamedTuple):
    delta: tl.tensor
    lse: tl.tensor
    origin: tl.tensor


@triton.constexpr_function
def vector_kind(site: Any, n: int) -> str:
    return site.query_vector_kinds[n]


@triton.constexpr_function
def vector_word(site: Any, n: int) -> int:
    """Where a query vector begins."""
    return 2 + n + site.query_vector_kinds[:n].count("l")


@triton.constexpr_function
def fetched_words(site: Any) -> int:
    """Those for which the Hopper kernel has shared memory: the origin only where ordinary rows have one."""
    return vector_word(site, site.query_vector_count) + site.fetches_origin


@triton.jit
def number_of(at: Head, grid: RowGrid) -> tl.tensor:
    """Of a head of Q, counted over the whole batch."""
    return (at.batch * grid.heads + at.head) * grid.groups + at.group


@triton.jit
def first_word(at: Head, grid: RowGrid) -> tl.tensor:
    """Where a head begins in `row_stats`."""
    owner = (at.batch.to(tl.int64) * grid.heads + at.head) * grid.groups + at.group
    return owner * grid.stats * grid.padded_queries


@triton.jit
def load_row_stats(row_stats: tl.tensor, at: Head, query: tl.tensor, grid: RowGrid) -> RowStats:
    pointers, stride = row_stats + first_word(at, grid) + query, grid.padded_queries
    return RowStats(tl.load(pointers), tl.load(pointers + stride), tl.load(pointers + (grid.stats - 1) * stride))


@triton.jit
def as_columns(stats: RowStats) -> RowStats:
    return RowStats(stats.delta[:, None], stats.lse[:, None], stats.origin[:, None])


@triton.jit
def as_rows(stats: RowStats) -> RowStats:
    return RowStats(stats.delta[None, :], stats.lse[None, :], stats.origin[None, :])


@triton.jit
def load_max_and_sum(row_out: Operand, at: Head, query: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """As the forward pass saved them."""
    row_max = tl.load(rows_of(row_out, at, query, query * 0), exists, 0.0)
    return row_max, tl.load(rows_of(row_out, at, query, query * 0 + 1), exists, 0.0)


@triton.jit
def _store_vectors(pointers: tl.tensor, vectors: tl.tuple, stride: tl.tensor, site: tl.constexpr) -> None:
    for n in tl.static_range(len(vectors)):
        place = pointers + vector_word(site, n) * stride
        if vector_kind(site, n) == "l":
            tl.store(place, vectors[n].to(tl.int32).to(tl.float32, bitcast=True))
            tl.store(place + stride, (vectors[n] >> 32).to(tl.int32).to(tl.float32, bitcast=True))
        else:
            tl.store(place, vectors[n].to(tl.float32, bitcast=True))


@triton.jit
def _sum_gradient(d_sum: tl.tuple, at: Head, query: tl.tensor, captured: tl.tuple) -> tl.tensor:
    gradient = 0.0
    if d_sum is not None:
        gradient = tl.load(rows_of(Operand(*d_sum), at, query, query * 0), query < captured[Q_LEN], 0.0)
    return gradient


@triton.jit
def _of_softmax(
    out: Operand,
    d_out: Operand,
    row_out: Operand,
    d_sum: tl.tuple,
    at: Head,
    query: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> RowStats:
    exists = query < captured[Q_LEN]
    feature = tl.arange(0, WIDTH)[None, :]
    inside = exists[:, None] & (feature < aligned(captured[V_DIM], out))
    result = tl.load(rows_of(out, at, query[:, None], feature), inside, 0.0).to(tl.float32)
    if site.residual_shift:
        word = tl.arange(0, WIDTH // 4)[None, :]
        places, is_stored = residual_places(rows_of(row_out, at, query, query * 0)[:, None], word, captured[V_DIM])
        result = with_residual(result, tl.load(places, exists[:, None] & is_stored, 0.0), site.residual_shift)
    d_out_tile = as_multiplied(tl.load(rows_of(d_out, at, query[:, None], feature), inside, 0.0), PRECISION)
    row_max, row_sum = load_max_and_sum(row_out, at, query, exists)
    factor = site.row_factor(row_max, row_sum, at, query, captured)
    delta = tl.sum(result * d_out_tile.to(tl.float32), 1) / (row_sum * factor)
    if d_sum is not None:
        delta -= _sum_gradient(d_sum, at, query, captured) / factor
    origin = row_max
    if site.unmasked_scale is not None:
        origin = tl.where(tl.abs(row_max) > HUGE, row_max, 0.0)
    lse = (row_max - origin) * LOG2_E - tl.log2(factor)
    if site.half:  # the forward pass rounded this product, and the sum holds that error
        lse -= tl.where(tl.abs(origin) < 2.0**24, tl.fma(origin, LOG2_E, -(origin * LOG2_E)), 0.0)
    # A row with no weight in the result gets P = 0. A row of NaN gets P = inf, which unlike NaN leaves its
    # masked keys at zero.
    idle, broken = (row_sum == 0) | (factor == 0), row_sum != row_sum
    return RowStats(
        tl.where(idle | broken, 0.0, delta),
        tl.where(idle, float("inf"), tl.where(broken, LOWEST, lse)),
        tl.where(idle | broken, 0.0, origin),
    )


@triton.jit
def fuseattn_backward_row_stats(
    out: tl.tuple,
    d_out: tl.tuple,
    row_out: tl.tuple,
    d_sum: tl.tuple,
    row_stats: tl.tensor,
    zeroed: tl.tensor,
    zeroed_elements: tl.tensor,
    counters: tl.tensor,
    lists: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """It also zeroes the `counters`, and any tensor for dQ that the Hopper kernel does not fill by itself.

    Given `lists`, its first programs fill those instead.
    """
    if lists is not None:  # noqa: SIM102
        if tl.program_id(0) < RangeLists(*lists).programs:
            list_by_ranges(RangeLists(*lists), tl.program_id(0), captured, site)
            return
    out, d_out, row_out, grid = Operand(*out), Operand(*d_out), Operand(*row_out), RowGrid(*grid)
    padded = grid.padded_queries
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # so that the first heads are left in the L2 cache
    owner = block // (padded // ROWS)
    at = head_of(owner, grid.heads, grid.groups)
    query = block % (padded // ROWS) * ROWS + tl.arange(0, ROWS)
    if site.has_softmax:
        stats = _of_softmax(out, d_out, row_out, d_sum, at, query, captured, site, WIDTH, PRECISION)
    else:
        zeros = tl.zeros([ROWS], tl.float32)
        stats = RowStats(zeros - _sum_gradient(d_sum, at, query, captured), zeros, zeros)
    pointers = row_stats + first_word(at, grid) + query
    tl.store(pointers, stats.delta)
    tl.store(pointers + padded, stats.lse)
    tl.store(pointers + (grid.stats - 1) * padded, stats.origin)
    if site.query_vector_count:
        _store_vectors(pointers, site.query_vectors(at, query, captured), padded, site)
    if zeroed is not None:
        element = block.to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH)
        tl.store(zeroed + element, 0.0, element < zeroed_elements)
    if block == 0:
        tl.store(counters + tl.arange(0, COUNTERS), 0)
