"""Prepares the numbers of each row, as words of 32 bits shaped (batch, head, group, word, padded query).

0. The weighted mean of the weights' gradients, which the softmax subtracts from each.
1. The shift of the exponent, in base two.
2. Where the site has one, an origin to subtract from the scores first. Beside `finfo.min`, a shift would lose the sum.

Then come the query vectors, for the Hopper kernel.
"""

from typing import Any

import triton
import triton.language as tl

from ..portable import rows_of
from ..softmax import LOG2_E, LOWEST


@triton.constexpr_function
def vector_kind(site: Any, n: int) -> str:
    return site.query_vector_kinds[n]


@triton.constexpr_function
def vector_word(site: Any, n: int) -> int:
    """Where a query vector begins."""
    return 2 + site.has_origin + n + site.query_vector_kinds[:n].count("l")


@triton.jit
def first_word(at: tl.tuple, grid: tl.tuple) -> tl.tensor:
    """`grid` begins with the heads, the group, the padded number of queries and the number of words."""
    return ((at[0].to(tl.int64) * grid[0] + at[1]) * grid[1] + at[2]) * grid[3] * grid[2]


@triton.jit
def load_words(words: tl.tensor, at: tl.tuple, query: tl.tensor, grid: tl.tuple, site: tl.constexpr) -> tl.tuple:
    pointers = words + first_word(at, grid) + query
    found = (tl.load(pointers), tl.load(pointers + grid[2]))
    if site.has_origin:
        found += (tl.load(pointers + 2 * grid[2]),)
    return found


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
def fuseattn_backward_rows(
    out: tl.tuple,
    d_out: tl.tuple,
    statistics: tl.tuple,
    d_sum: tl.tuple,
    words: tl.tensor,
    sums: tl.tensor,
    claimed: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """It also zeroes what the Hopper kernel adds to: the `sums` that become dQ, and the count of items `claimed`."""
    heads, groups, padded, _ = grid
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # so that the first heads are left in the L2 cache
    owner = block // (padded // ROWS)
    at = (owner // groups // heads, owner // groups % heads, owner % groups)
    query = block % (padded // ROWS) * ROWS + tl.arange(0, ROWS)
    exists = query < captured[0]
    feature = tl.arange(0, WIDTH)[None, :]
    inside = exists[:, None] & (feature < captured[2])
    result = tl.load(rows_of(out, at, query[:, None], feature), inside, 0.0).to(tl.float32)
    upstream = tl.load(rows_of(d_out, at, query[:, None], feature), inside, 0.0).to(tl.float32)
    row_max = tl.load(rows_of(statistics, at, query, query * 0), exists, 0.0)
    row_sum = tl.load(rows_of(statistics, at, query, query * 0 + 1), exists, 0.0)
    factor = site.row_factor(row_max, row_sum, at, query, captured)
    mean = tl.sum(result * upstream, 1) / (row_sum * factor)
    if d_sum is not None:
        mean -= tl.load(rows_of(d_sum, at, query, query * 0), exists, 0.0) / factor
    origin = tl.zeros([ROWS], tl.float32)
    if site.has_origin:
        origin = tl.where(row_max <= site.origin_below, row_max, 0.0)
    shift = (row_max - origin) * LOG2_E - tl.log2(factor)
    if site.has_origin and site.half:  # the forward pass rounded this product, and the sum holds that error
        shift -= tl.where(tl.abs(origin) < 2.0**24, tl.fma(origin, LOG2_E, -(origin * LOG2_E)), 0.0)
    # An idle row gets no weights. A row of NaN gets infinite ones, which unlike NaN leave its masked keys at zero.
    idle, broken = (row_sum == 0) | (factor == 0), row_sum != row_sum
    pointers = words + first_word(at, grid) + query
    tl.store(pointers, tl.where(idle | broken, 0.0, mean))
    tl.store(pointers + padded, tl.where(idle, float("inf"), tl.where(broken, LOWEST, shift)))
    if site.has_origin:
        tl.store(pointers + 2 * padded, tl.where(idle | broken, 0.0, origin))
    if site.query_vector_count:
        _store_vectors(pointers, site.query_vectors(at, query, captured), padded, site)
    if sums is not None:
        tl.store(sums + block.to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH), 0.0)
    if claimed is not None:  # noqa: SIM102
        if block == 0:
            tl.store(claimed, 0)
