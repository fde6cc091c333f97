"""Computes the rows' means anew, from the very weights that the other backward kernels will use.

From a 16-bit result, a mean is off by a rounding, so the gradients of a row's scores do not sum to zero. Mostly eager
rounds as much. But that error is multiplied by whatever all keys have in common, which matters in two cases:

- A learned scale or slope sums the gradients of a whole row.
- Beside huge scores, the forward pass rounds the largest weight, and every tie with it alike.
"""

import triton
import triton.language as tl

from ..portable import rows_of
from .portable import load_pair
from .rows import first_word, load_words
from .scores import recomputed
from .walk import plan_walk, step_start

_HUGE = tl.constexpr(2.0**10)


@triton.jit
def _renew(
    memory: tl.tuple,
    d_sum: tl.tuple,
    at: tl.tuple,
    first: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    q, k, v, d_out, statistics, words, grid, schedule = memory
    query = first + tl.arange(0, tiles.owned)
    walk = plan_walk(at, first, (captured[0], captured[1]), schedule, tiles)
    q_tile, upstream = load_pair((q, d_out), at, (first, tl.arange(0, tiles.owned), captured[0]), tiles, tiles.ragged)
    numbers = [word[:, None] for word in load_words(words, at, query, grid, site)]
    weighted, total = tl.zeros([tiles.owned], tl.float32), tl.zeros([tiles.owned], tl.float32)
    for step in range(walk[1]):
        start = step_start(tl.cast(step, tl.int32), walk[2], schedule, tiles)
        span = (start, tl.arange(0, tiles.step), captured[1])
        k_tile, v_tile = load_pair((k, v), (at[0], at[1], at[1] * 0), span, tiles, tiles.ragged)
        place = (at, query[:, None], (start + span[1])[None, :])
        dots = tl.dot(q_tile, tl.trans(k_tile), input_precision=tiles.precision)
        weights = recomputed((dots,), numbers, place, captured, site, tiles.ragged, True)[0]
        total += tl.sum(weights, 1)
        if site.drops:
            weights = tl.where(site.kept((), place[0], place[1], place[2], captured), weights, 0.0)
        weighted += tl.sum(weights * tl.dot(upstream, tl.trans(v_tile), input_precision=tiles.precision), 1)
    if d_sum is not None:
        row_sum = tl.load(rows_of(statistics, at, query, query * 0 + 1), query < captured[0], 0.0)
        weighted -= row_sum * tl.load(rows_of(d_sum, at, query, query * 0), query < captured[0], 0.0)
    tl.store(words + first_word(at, grid) + query, weighted / total, (total > 0) & (total < float("inf")))


@triton.jit
def fuseattn_backward_means(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    statistics: tl.tuple,
    d_sum: tl.tuple,
    words: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    ROWS: tl.constexpr,
    ALWAYS: tl.constexpr,
) -> None:
    """Unless `ALWAYS`, a program only looks at the maxima of its `ROWS`, and does no more if none is huge."""
    heads, groups, chunks = grid[0], grid[1], grid[4]
    owner, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * ROWS
    at = (owner // groups // heads, owner // groups % heads, owner % groups)
    end = tl.minimum(first + ROWS, captured[0])
    if not ALWAYS:
        query = first + tl.arange(0, ROWS)
        row_max = tl.load(rows_of(statistics, at, query, query * 0), query < end, 0.0)
        is_huge = (tl.abs(row_max) > _HUGE) & (row_max > site.hidden_below)
        end = tl.where(tl.max(is_huge.to(tl.int32)) > 0, end, first)
    memory = (q, k, v, d_out, statistics, words, grid, schedule)
    for row in range(first, end, tiles.owned):
        _renew(memory, d_sum, at, tl.cast(row, tl.int32), captured, site, tiles)
