"""One pass over the keys, with the statistics that the forward pass left. `ir/tangents.py` has the equations."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...backward.row_stats import load_max_and_sum
from ...backward.tiles import Span, load_pair
from ...codegen.contract import Head, ScoreInputs
from ...common.coordinates import KV_LEN, Q_LEN, V_DIM, head_of, kv_head, rows_of
from ...common.matmul import as_factor, dot_products, matmul
from ...common.signature import Grid, Operand, ScheduleTable
from ...common.softmax import LOG2_E
from ...common.walk import key_start, plan_walk
from ..prefill.kernel import load_queries


class _Rows(NamedTuple):
    """What stays the same as a tile of queries walks through the keys. The numbers for each row are columns."""

    q: tl.tensor
    d_q: tl.tensor
    at: Head
    query: tl.tensor
    row_max: tl.tensor
    factor: tl.tensor


class _Keys(NamedTuple):
    k: Operand
    v: Operand
    d_k: Operand
    d_v: Operand
    schedule: ScheduleTable
    walk: tl.tuple


@triton.jit
def _sweep(
    sums: tl.tuple,
    rows: _Rows,
    keys: _Keys,
    first_step: tl.tensor,
    end_step: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tangent: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    total, d_sum = sums
    guard: tl.constexpr = MASKED and tiles.needs_bounds_check
    for step in range(first_step, end_step):
        span = Span(key_start(step, keys.walk, keys.schedule, tiles), tl.arange(0, tiles.keys), captured[KV_LEN])
        key = (span.first + span.offsets)[None, :]
        k, v = load_pair(keys.k, keys.v, kv_head(rows.at), span, tiles, guard)
        d_k, d_v = load_pair(keys.d_k, keys.d_v, kv_head(rows.at), span, tiles, guard)
        d_dots = dot_products(rows.q, d_k, dot_products(rows.d_q, k, None, tiles.precision), tiles.precision)
        tile = ScoreInputs(dot_products(rows.q, k, None, tiles.precision), source=d_dots)
        if MASKED:
            weights, d_weights = tangent.masked(tile, rows.at, rows.query, key, captured)
        else:
            weights, d_weights = tangent.unmasked(tile, rows.at, rows.query, key, captured)
        if site.has_softmax:
            weights = tl.exp2((weights - rows.row_max) * LOG2_E)
            d_weights = tl.where(weights == 0, 0.0, weights * d_weights)  # a hidden key's tangent may be anything
        if guard:
            weights, d_weights = tl.where(key < span.length, weights, 0.0), tl.where(key < span.length, d_weights, 0.0)
        d_sum += tl.sum(d_weights, 1, keep_dims=True)
        if site.has_dropout:
            is_kept = site.dropout_mask(None, rows.at, rows.query, key, captured)
            weights, d_weights = tl.where(is_kept, weights, 0.0), tl.where(is_kept, d_weights, 0.0)
        total = matmul((d_weights * rows.factor).to(v.dtype), as_factor(v, tiles.precision), total, tiles.precision)
        total = matmul((weights * rows.factor).to(v.dtype), as_factor(d_v, tiles.precision), total, tiles.precision)
    return total, d_sum


@triton.jit
def fuseattn_tangent(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_q: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    primal: tl.tuple,
    statistics: tl.tuple,
    out: tl.tuple,
    row_out: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tangent: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`site` is the forward pass's. `out` takes the tangent of its `primal` result, and `row_out` that of the sum."""
    grid, schedule = Grid(*grid), ScheduleTable(*schedule)
    at = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups)
    first = (grid.tiles - 1 - tl.program_id(0) % grid.tiles) * tiles.rows
    walk = plan_walk(at, first, tl.minimum(first + tiles.rows, captured[Q_LEN]) - 1, captured, schedule, site, tiles)
    query = first + tl.arange(0, tiles.rows)
    q_tile = load_queries(Operand(*q), at, query, captured, site, tiles).for_keys
    d_q_tile = load_queries(Operand(*d_q), at, query, captured, site, tiles).for_keys
    query, feature = query[:, None], tl.arange(0, tiles.value_width)[None, :]
    exists = query < captured[Q_LEN]
    row_max, row_sum = load_max_and_sum(Operand(*statistics), at, query, exists)
    factor = tangent.row_factor(row_max, row_sum, at, query, captured) + tl.zeros_like(row_sum)
    rows = _Rows(q_tile, d_q_tile, at, query, tl.where(row_sum == 0, 0.0, row_max), factor)
    keys = _Keys(Operand(*k), Operand(*v), Operand(*d_k), Operand(*d_v), schedule, walk)
    sums = tl.zeros([tiles.rows, tiles.value_width], tl.float32), tl.zeros_like(row_sum)
    sums = _sweep(sums, rows, keys, 0, walk.masked_steps, captured, site, tangent, tiles, True)
    total, d_sum = _sweep(sums, rows, keys, walk.masked_steps, walk.steps, captured, site, tangent, tiles, False)
    inside = exists & (feature < captured[V_DIM])
    if site.has_softmax:
        result = tl.load(rows_of(Operand(*primal), at, query, feature), inside, 0.0)
        total = tl.where(factor == 0, 0.0, total - result.to(tl.float32) * (d_sum / row_sum))
    tl.store(rows_of(Operand(*out), at, query, feature), total, inside)
    tl.store(rows_of(Operand(*row_out), at, query, query * 0), d_sum, exists)
