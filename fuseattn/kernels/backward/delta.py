"""Recomputes `delta` as rowsum(P * dP), and `lse`, from the very P that the other backward kernels will use.

From a 16-bit O, delta = rowsum(O * dO) is off by a rounding, so a row of dS does not sum to zero. Mostly eager rounds
as much. But that error is multiplied by whatever all keys have in common, which matters in two cases:

- The gradient of a learned scale or slope sums a whole row of dS.
- Beside huge scores, the forward pass rounds the largest weight, and every tie with it alike.

Beside huge scores the two passes also round their exponents differently, so `lse` is corrected until P has the sum
that it had in the forward pass.
"""

import triton
import triton.language as tl

from ..codegen.contract import Head, ScoreInputs
from ..common.coordinates import KV_LEN, Q_LEN, head_of, kv_head, rows_of
from ..common.matmul import dot_products
from ..common.signature import Operand, ScheduleTable
from .arguments import RowGrid
from .row_stats import HUGE, HUGE_ROWS, as_columns, first_word, load_max_and_sum, load_row_stats
from .scores import Indices, recompute_weights
from .tiles import Inputs, Span, load_pair
from .walk import plan_walk, step_start


@triton.jit
def _recompute_tile(
    inputs: Inputs,
    row_out: Operand,
    d_sum: tl.tuple,
    schedule: ScheduleTable,
    at: Head,
    first: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    checks: tl.constexpr = tiles.needs_bounds_check
    query = first + tl.arange(0, tiles.owned)
    walk = plan_walk(at, first, captured[Q_LEN], captured[KV_LEN], schedule, tiles)
    queries = Span(first, tl.arange(0, tiles.owned), captured[Q_LEN])
    q, d_out = load_pair(inputs.q, inputs.d_out, at, queries, tiles, checks)
    stats = load_row_stats(inputs.row_stats, at, query, inputs.grid)
    columns = as_columns(stats)
    weighted, total = tl.zeros([tiles.owned], tl.float32), tl.zeros([tiles.owned], tl.float32)
    for step in range(walk.steps):
        start = step_start(tl.cast(step, tl.int32), walk.position, schedule, tiles)
        keys = Span(start, tl.arange(0, tiles.step), captured[KV_LEN])
        k, v = load_pair(inputs.k, inputs.v, kv_head(at), keys, tiles, checks)
        indices = Indices(at, query[:, None], (start + keys.offsets)[None, :])
        dots = dot_products(q, k, None, tiles.precision)
        weights, _ = recompute_weights(ScoreInputs(dots), columns, indices, captured, site, checks, True)
        total += tl.sum(weights, 1)
        if site.has_dropout:
            weights = tl.where(site.dropout_mask(None, at, indices.query, indices.key, captured), weights, 0.0)
        weighted += tl.sum(weights * dot_products(d_out, v, None, tiles.precision), 1)
    exists = query < captured[Q_LEN]
    row_max, row_sum = load_max_and_sum(row_out, at, query, exists)
    factor = site.row_factor(row_max, row_sum, at, query, captured)
    delta = weighted / total
    if d_sum is not None:
        delta -= tl.load(rows_of(Operand(*d_sum), at, query, query * 0), exists, 0.0) / factor
    pointers, has_weight = inputs.row_stats + first_word(at, inputs.grid) + query, (total > 0) & (total < float("inf"))
    tl.store(pointers, delta, has_weight)
    tl.store(pointers + inputs.grid.padded_queries, stats.lse + tl.log2(total / (row_sum * factor)), has_weight)


@triton.jit
def fuseattn_backward_delta(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    row_out: tl.tuple,
    d_sum: tl.tuple,
    row_stats: tl.tensor,
    counters: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    ROWS: tl.constexpr,
    ALWAYS: tl.constexpr,
) -> None:
    """Unless `ALWAYS`, a program only looks at the maxima of its `ROWS`, and does no more if none is huge."""
    row_out, grid, schedule = Operand(*row_out), RowGrid(*grid), ScheduleTable(*schedule)
    inputs = Inputs(Operand(*q), Operand(*k), Operand(*v), Operand(*d_out), row_stats, grid)
    owner, first = tl.program_id(0) // grid.tiles, tl.program_id(0) % grid.tiles * ROWS
    at = head_of(owner, grid.heads, grid.groups)
    end = tl.minimum(first + ROWS, captured[Q_LEN])
    query = first + tl.arange(0, ROWS)
    row_max = tl.load(rows_of(row_out, at, query, query * 0), query < end, 0.0)
    has_huge = tl.max(((tl.abs(row_max) > HUGE) & (row_max > site.hidden_below)).to(tl.int32)) > 0
    tl.store(counters + HUGE_ROWS, 1, has_huge)
    if not ALWAYS:
        end = tl.where(has_huge, end, first)
    for row in range(first, end, tiles.owned):
        _recompute_tile(inputs, row_out, d_sum, schedule, at, tl.cast(row, tl.int32), captured, site, tiles)
