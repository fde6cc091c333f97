"""The backward pass. One kernel stores P and dS, and one takes the three matmuls that read them.

`backward/scores.py` has the equations. Each gradient has one writer, so every run gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...backward.arguments import RowGrid
from ...backward.row_stats import as_columns, load_row_stats
from ...backward.scores import Indices, recompute_weights, score_gradients
from ...backward.walk import SCHEDULE_TILE, plan_walk, step_start
from ...codegen.contract import Head, ScoreInputs
from ...common.coordinates import KV_LEN, Q_LEN, kv_head, rows_of
from ...common.matmul import as_factor, dot_products, matmul
from ...common.schedule import schedule_row
from ...common.signature import Operand, ScheduleTable
from ...common.wide_rows import load_features, wide_rows
from .arguments import Items
from .items import item_at, stored_at

_LISTED_AT_ONCE = tl.constexpr(256)


@triton.jit
def fuseattn_wide_backward_scores(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    weights: tl.tensor,
    d_scores: tl.tensor,
    row_stats: tl.tensor,
    grid: tl.tuple,
    first_item: tl.tensor,
    items: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The programs along the grid's first axis take turns at an item's steps. A matrix that is None is dead code."""
    items, schedule = Items(*items), ScheduleTable(*schedule)
    at, first_query = item_at(first_item + tl.program_id(1), items, tiles.owned)
    row = tl.arange(0, tiles.owned)
    walk, query = plan_walk(at, first_query, captured[Q_LEN], captured[KV_LEN], schedule, tiles), first_query + row
    checks: tl.constexpr = tiles.needs_bounds_check
    for step in tl.range(tl.program_id(0), walk.steps, tl.num_programs(0), disable_licm=True):
        key = step_start(tl.cast(step, tl.int32), walk.position, schedule, tiles) + tl.arange(0, tiles.step)
        queries = wide_rows(Operand(*q), at, query, captured[Q_LEN], tiles.key_size)
        keys = wide_rows(Operand(*k), kv_head(at), key, captured[KV_LEN], tiles.key_size)
        dots = dot_products(queries, keys, None, tiles.precision)
        upstream = wide_rows(Operand(*d_out), at, query, captured[Q_LEN], tiles.value_size)
        values = wide_rows(Operand(*v), kv_head(at), key, captured[KV_LEN], tiles.value_size)
        d_weights = dot_products(upstream, values, None, tiles.precision)
        stats = as_columns(load_row_stats(row_stats, at, query, RowGrid(*grid)))
        indices = Indices(at, query[:, None], key[None, :])
        tile, derivative = recompute_weights(ScoreInputs(dots), stats, indices, captured, site, checks, True)
        tile, d_tile = score_gradients(
            tile, derivative, d_weights, stats.delta, None, indices, captured, site, checks, True
        )
        if weights is not None:
            tl.store(stored_at(weights, tl.program_id(1) * tiles.owned + row, key, items), tile)
        if d_scores is not None:
            tl.store(stored_at(d_scores, tl.program_id(1) * tiles.owned + row, key, items), d_tile)


class _Launch(NamedTuple):
    """It has whole heads of K, or a part of one."""

    first_item: tl.tensor
    count: tl.tensor
    items: Items
    classes: ScheduleTable
    listing: tl.tensor  # this program's room for as many numbers as the launch has items of one head
    captured: tl.tuple


@triton.jit
def _list_items(
    launch: _Launch, first: tl.tensor, stop: tl.tensor, first_key: tl.tensor, tiles: tl.constexpr
) -> tl.tensor:
    """Those of a range that see a tile of keys. Returns their number."""
    count = first * 0
    for start in range(first, stop, _LISTED_AT_ONCE):
        number = start + tl.arange(0, _LISTED_AT_ONCE)
        at, first_query = item_at(number, launch.items, tiles.owned)
        place = schedule_row(launch.classes, at, first_query, SCHEDULE_TILE) + first_key // SCHEDULE_TILE * 2
        sees = (tl.load(launch.classes.pointer + place, number < stop, 0) != 0).to(tl.int32)
        tl.store(launch.listing + count + tl.cumsum(sees) - 1, number, sees != 0)
        count += tl.sum(sees)
    tl.debug_barrier()
    return count


@triton.jit
def _key_gradient(
    program: tl.tensor,
    matrix: tl.tensor,
    operand: Operand,
    target: Operand,
    sums: tl.tensor,
    launch: _Launch,
    SIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """dS^T Q or P^T dO, for some features of a tile of keys. `sums` carries a head's from launch to launch."""
    items, captured = launch.items, launch.captured
    pieces: tl.constexpr = (SIZE + tiles.width - 1) // tiles.width
    each_head = items.groups * items.query_tiles
    heads = (launch.count + each_head - 1) // each_head
    first_key, owner = (
        program // pieces // heads * tiles.owned,
        launch.first_item // each_head + program // pieces % heads,
    )
    first = tl.maximum(owner * each_head, launch.first_item)
    stop = tl.minimum((owner + 1) * each_head, launch.first_item + launch.count)
    count = _list_items(launch, first, stop, first_key, tiles) if tiles.scheduled else stop - first
    key, first_feature = first_key + tl.arange(0, tiles.owned), program % pieces * tiles.width
    total = tl.zeros([tiles.owned, tiles.width], tl.float32)
    parts: tl.constexpr = tiles.owned // tiles.step
    for step in range(count * parts):
        part = tl.cast(step, tl.int32)
        number = tl.load(launch.listing + part // parts) if tiles.scheduled else first + part // parts
        at, first_query = item_at(number, items, tiles.owned)
        row = part % parts * tiles.step + tl.arange(0, tiles.step)
        right = load_features(
            wide_rows(operand, at, first_query + row, captured[Q_LEN], SIZE), first_feature, tiles.width
        )
        left = tl.load(stored_at(matrix, (number - launch.first_item) * tiles.owned + row, key, items))
        total = matmul(tl.trans(left), as_factor(right, tiles.precision), total, tiles.precision)
    key, feature = key[:, None], first_feature + tl.arange(0, tiles.width)[None, :]
    exists, is_last = (key < captured[KV_LEN]) & (feature < SIZE), stop == (owner + 1) * each_head
    if sums is not None:
        carried = sums + key.to(tl.int64) * SIZE + feature
        total += tl.load(carried, exists & (first > owner * each_head), 0.0)
        tl.store(carried, total, exists & ~is_last)
    at = Head(owner // items.heads, owner % items.heads, owner * 0)
    tl.store(rows_of(target, at, key, feature), total * FACTOR, exists & is_last)


@triton.jit
def _query_gradient(
    program: tl.tensor,
    d_scores: tl.tensor,
    k: Operand,
    d_q: Operand,
    launch: _Launch,
    schedule: ScheduleTable,
    FACTOR: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """dS K, for some features of an item."""
    items, captured = launch.items, launch.captured
    pieces: tl.constexpr = (tiles.key_size + tiles.width - 1) // tiles.width
    at, first_query = item_at(launch.first_item + program // pieces, items, tiles.owned)
    walk = plan_walk(at, first_query, captured[Q_LEN], captured[KV_LEN], schedule, tiles)
    row, first_feature = tl.arange(0, tiles.owned), program % pieces * tiles.width
    total = tl.zeros([tiles.owned, tiles.width], tl.float32)
    for step in range(walk.steps):
        key = step_start(tl.cast(step, tl.int32), walk.position, schedule, tiles) + tl.arange(0, tiles.step)
        right = load_features(
            wide_rows(k, kv_head(at), key, captured[KV_LEN], tiles.key_size), first_feature, tiles.width
        )
        left = tl.load(stored_at(d_scores, program // pieces * tiles.owned + row, key, items))
        total = matmul(left, as_factor(right, tiles.precision), total, tiles.precision)
    query, feature = first_query + row[:, None], first_feature + tl.arange(0, tiles.width)[None, :]
    tl.store(rows_of(d_q, at, query, feature), total * FACTOR, (query < captured[Q_LEN]) & (feature < tiles.key_size))


@triton.jit
def fuseattn_wide_backward_products(
    q: tl.tuple,
    k: tl.tuple,
    d_out: tl.tuple,
    d_q: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    weights: tl.tensor,
    d_scores: tl.tensor,
    d_k_sums: tl.tensor,
    d_v_sums: tl.tensor,
    listings: tl.tensor,
    listing_stride: tl.tensor,
    first_item: tl.tensor,
    count: tl.tensor,
    d_k_programs: tl.tensor,
    d_v_programs: tl.tensor,
    items: tl.tuple,
    captured: tl.tuple,
    classes: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Programs for dK, then for dV, then for dQ. One launch fills the GPU better than three."""
    program = tl.program_id(0)
    listing = listings + program.to(tl.int64) * listing_stride
    launch = _Launch(first_item, count, Items(*items), ScheduleTable(*classes), listing, captured)
    if program < d_k_programs:
        if d_k is not None:
            _key_gradient(
                program, d_scores, Operand(*q), Operand(*d_k), d_k_sums, launch, tiles.key_size, site.factor, tiles
            )
    elif program < d_k_programs + d_v_programs:
        if d_v is not None:
            _key_gradient(
                program - d_k_programs,
                weights,
                Operand(*d_out),
                Operand(*d_v),
                d_v_sums,
                launch,
                tiles.value_size,
                1.0,
                tiles,
            )
    elif d_q is not None:
        _query_gradient(
            program - d_k_programs - d_v_programs,
            d_scores,
            Operand(*k),
            Operand(*d_q),
            launch,
            ScheduleTable(*schedule),
            site.factor,
            tiles,
        )
