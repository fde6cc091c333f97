"""One kernel for dK and dV, and one for dQ, in plain Triton. `backward/scores.py` has the equations.

Each gradient then has one writer, so every run gives the same bits. Given a `dq_accum`, the first kernel takes the
steps of `joint.py`, and the second is not needed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...backward.arguments import RowGrid
from ...backward.row_stats import RowStats, as_columns, as_rows, load_row_stats
from ...backward.scores import Indices, recompute_weights, score_gradients
from ...backward.tiles import Inputs, Span, load_pair
from ...backward.walk import masked_if_huge, plan_walk, step_start, steps_of
from ...codegen.contract import Head, ScoreInputs
from ...common.coordinates import KV_LEN, Q_LEN, head_of, kv_head, rows_of
from ...common.matmul import as_factor, dot_products, matmul
from ...common.signature import Operand, ScheduleTable
from .joint import joint_step

_BAND = tl.constexpr(8)  # tiles of keys


class _OwnedKeys(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    at: Head  # the first of the heads of Q that the program takes
    key: tl.tensor
    position: tl.tensor  # of the walk


class _OwnedQueries(NamedTuple):
    q: tl.tensor
    d_out: tl.tensor
    stats: RowStats
    at: Head
    query: tl.tensor
    position: tl.tensor  # of the walk


@triton.jit
def _store(tile: tl.tensor, target: Operand, at: Head, row: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> None:
    feature = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows_of(target, at, row[:, None], feature), tile, (row[:, None] < length) & (feature < SIZE))


@triton.jit
def _key_step(
    sums: tl.tuple,
    owned: _OwnedKeys,
    inputs: Inputs,
    at: Head,
    first: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Adds to dK and dV. The tiles of scores are transposed, with a row for each key."""
    d_k, d_v = sums
    checks: tl.constexpr = tiles.needs_bounds_check
    query = first + tl.arange(0, tiles.step)
    span = Span(first, tl.arange(0, tiles.step), captured[Q_LEN])
    q, d_out = load_pair(inputs.q, inputs.d_out, at, span, tiles, MASKED and checks)
    stats = as_rows(load_row_stats(inputs.row_stats, at, query, inputs.grid))
    indices = Indices(at, query[None, :], owned.key[:, None])
    dots = dot_products(owned.k, q, None, tiles.precision, MIRRORED=True)
    weights, derivative = recompute_weights(ScoreInputs(dots), stats, indices, captured, site, checks, MASKED)
    d_weights = dot_products(owned.v, d_out, None, tiles.precision, MIRRORED=True)
    weights, d_scores = score_gradients(
        weights, derivative, d_weights, stats.delta, None, indices, captured, site, checks, MASKED
    )
    d_v = matmul(weights.to(d_out.dtype), as_factor(d_out, tiles.precision), d_v, tiles.precision)
    d_k = matmul(d_scores.to(q.dtype), as_factor(q, tiles.precision), d_k, tiles.precision)
    return d_k, d_v


@triton.jit
def _sweep_queries(
    sums: tl.tuple,
    owned: _OwnedKeys,
    inputs: Inputs,
    dq_accum: tl.tensor,
    schedule: ScheduleTable,
    first_step: tl.tensor,
    end_step: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    for step in range(first_step, end_step):
        n = tl.cast(step, tl.uint32)
        at = Head(owned.at.batch, owned.at.head, owned.at.group + (n % tiles.heads).to(tl.int32))
        first = step_start((n // tiles.heads).to(tl.int32), owned.position, schedule, tiles)
        if dq_accum is None:
            sums = _key_step(sums, owned, inputs, at, first, captured, site, tiles, MASKED)
        else:
            sums = joint_step(sums, owned, inputs, dq_accum, at, first, captured, site, tiles, MASKED)
    return sums


@triton.jit
def _in_bands(number: tl.tensor, count: tl.tensor, key_tiles: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    """The head of K and the tile of keys with this number.

    Under a causal mask the first keys take longest, so every head's first band starts before any head's second. The
    programs of a band share their queries in the L2 cache.
    """
    band = _BAND if tiles.masks else key_tiles
    heads = count // key_tiles
    first = number // (heads * band) * band
    within, width = number - first * heads, tl.minimum(band, key_tiles - first)
    return within // width, first + within % width


@triton.jit
def fuseattn_backward_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    dq_accum: tl.tensor,
    row_stats: tl.tensor,
    counters: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The gradients' group axis runs over the splits. The work for one that is None is dead code."""
    grid, schedule = RowGrid(*grid), ScheduleTable(*schedule)
    inputs = Inputs(Operand(*q), Operand(*k), Operand(*v), Operand(*d_out), row_stats, grid)
    splits = grid.groups // tiles.heads * tiles.query_splits
    owner, tile = _in_bands(tl.program_id(0) // splits, tl.num_programs(0) // splits, grid.tiles, tiles)
    split, first = tl.program_id(0) % splits, tile * tiles.owned
    at = Head(owner // grid.heads, owner % grid.heads, split // tiles.query_splits * tiles.heads)
    key = first + tl.arange(0, tiles.owned)
    walk = masked_if_huge(plan_walk(at, first, captured[KV_LEN], captured[Q_LEN], schedule, tiles), counters, site)
    steps = steps_of(walk, split % tiles.query_splits, tiles)
    span = Span(first, tl.arange(0, tiles.owned), captured[KV_LEN])
    k_tile, v_tile = load_pair(inputs.k, inputs.v, kv_head(at), span, tiles, tiles.needs_bounds_check)
    owned = _OwnedKeys(k_tile, v_tile, at, key, walk.position)
    sums = (tl.zeros(k_tile.shape, tl.float32), tl.zeros(v_tile.shape, tl.float32))
    if tiles.masks or tiles.needs_bounds_check or site.unmasked_scale is not None:
        sums = _sweep_queries(
            sums, owned, inputs, dq_accum, schedule, steps.first, steps.first_unmasked, captured, site, tiles, True
        )
    if tiles.scheduled or not tiles.masks:
        sums = _sweep_queries(
            sums, owned, inputs, dq_accum, schedule, steps.first_unmasked, steps.end, captured, site, tiles, False
        )
    k_sum, v_sum = sums
    part = Head(at.batch, at.head, split)
    if d_k is not None:
        _store(k_sum * site.factor, Operand(*d_k), part, key, captured[KV_LEN], tiles.key_size)
    if d_v is not None:
        _store(v_sum, Operand(*d_v), part, key, captured[KV_LEN], tiles.value_size)


@triton.jit
def _sweep_keys(
    d_q: tl.tensor,
    owned: _OwnedQueries,
    inputs: Inputs,
    schedule: ScheduleTable,
    first_step: tl.tensor,
    end_step: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    shared = kv_head(owned.at)
    checks: tl.constexpr = tiles.needs_bounds_check
    for step in range(first_step, end_step):
        first = step_start(tl.cast(step, tl.int32), owned.position, schedule, tiles)
        key = first + tl.arange(0, tiles.step)
        span = Span(first, tl.arange(0, tiles.step), captured[KV_LEN])
        k, v = load_pair(inputs.k, inputs.v, shared, span, tiles, MASKED and checks)
        indices = Indices(owned.at, owned.query[:, None], key[None, :])
        dots = dot_products(owned.q, k, None, tiles.precision)
        weights, derivative = recompute_weights(ScoreInputs(dots), owned.stats, indices, captured, site, checks, MASKED)
        d_weights = dot_products(owned.d_out, v, None, tiles.precision)
        _, d_scores = score_gradients(
            weights, derivative, d_weights, owned.stats.delta, None, indices, captured, site, checks, MASKED
        )
        d_q = matmul(d_scores.to(k.dtype), as_factor(k, tiles.precision), d_q, tiles.precision)
    return d_q


@triton.jit
def fuseattn_backward_queries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    d_q: tl.tuple,
    row_stats: tl.tensor,
    counters: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    grid, schedule = RowGrid(*grid), ScheduleTable(*schedule)
    inputs = Inputs(Operand(*q), Operand(*k), Operand(*v), Operand(*d_out), row_stats, grid)
    at = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups)
    first = (grid.tiles - 1 - tl.program_id(0) % grid.tiles) * tiles.owned
    query = first + tl.arange(0, tiles.owned)
    walk = masked_if_huge(plan_walk(at, first, captured[Q_LEN], captured[KV_LEN], schedule, tiles), counters, site)
    span = Span(first, tl.arange(0, tiles.owned), captured[Q_LEN])
    q_tile, d_out_tile = load_pair(inputs.q, inputs.d_out, at, span, tiles, tiles.needs_bounds_check)
    stats = as_columns(load_row_stats(row_stats, at, query, grid))
    owned = _OwnedQueries(q_tile, d_out_tile, stats, at, query, walk.position)
    total = tl.zeros(q_tile.shape, tl.float32)
    if tiles.masks or tiles.needs_bounds_check or site.unmasked_scale is not None:
        total = _sweep_keys(total, owned, inputs, schedule, 0, walk.masked_steps, captured, site, tiles, True)
    if tiles.scheduled or not tiles.masks:
        total = _sweep_keys(total, owned, inputs, schedule, walk.masked_steps, walk.steps, captured, site, tiles, False)
    _store(total * site.factor, Operand(*d_q), at, query, captured[Q_LEN], tiles.key_size)
