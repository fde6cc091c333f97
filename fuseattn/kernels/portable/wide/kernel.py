"""The forward pass. Each tile's weights are relative to its own maxima, and are rescaled as they meet V.

They are stored in the order of the item's walk. `statistics` is shaped (item, step, maximum or sum, row).

Under `tiles.has_headroom`, zero stands in for every moderate maximum. Mostly an item's tiles then agree, and their
weights go from shared memory to the tensor cores as they are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.contract import Head, ScoreInputs
from ...common import softmax
from ...common.coordinates import KV_LEN, Q_LEN, kv_head
from ...common.matmul import as_factor, dot_products, matmul
from ...common.signature import Operand, ScheduleTable
from ...common.softmax import Softmax
from ...common.walk import key_start, plan_walk
from ...common.wide_rows import load_features, wide_rows
from ..prefill.kernel import store_results
from .arguments import Items
from .items import Item, item_at, stored_at

_MERGED_STEPS = tl.constexpr(8)
_LEAST_MODERATE, _MOST_MODERATE = tl.constexpr(-16.0), tl.constexpr(32.0)


@triton.jit
def _walk_of(
    item: Item, captured: tl.tuple, schedule: ScheduleTable, site: tl.constexpr, tiles: tl.constexpr
) -> tl.tuple:
    last_query = tl.minimum(item.first_query + tiles.rows, captured[Q_LEN]) - 1
    return plan_walk(item.at, item.first_query, last_query, captured, schedule, site, tiles)


@triton.jit
def _maxima_at(statistics: tl.tensor, step: tl.tensor, row: tl.tensor, items: Items, tiles: tl.constexpr) -> tl.tensor:
    """For this program's item. The sums follow them."""
    return statistics + (tl.program_id(1) * (items.columns // tiles.keys) + step) * (2 * tiles.rows) + row


@triton.jit
def fuseattn_wide_weights(
    q: tl.tuple,
    k: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    first_item: tl.tensor,
    items: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The programs along the grid's first axis take turns at an item's steps."""
    items, schedule = Items(*items), ScheduleTable(*schedule)
    item, row = item_at(first_item + tl.program_id(1), items, tiles.rows), tl.arange(0, tiles.rows)
    walk, query = _walk_of(item, captured, schedule, site, tiles), item.first_query + row
    queries = wide_rows(Operand(*q), item.at, query, captured[Q_LEN], tiles.key_size)
    for step in tl.range(tl.program_id(0), walk.steps, tl.num_programs(0), disable_licm=True):
        key = key_start(step, walk, schedule, tiles) + tl.arange(0, tiles.keys)
        keys = wide_rows(Operand(*k), kv_head(item.at), key, captured[KV_LEN], tiles.key_size)
        dots = dot_products(queries, keys, None, tiles.precision)
        scores = site.masked(ScoreInputs(dots), item.at, query[:, None], key[None, :], captured)
        state = softmax.start(dots, tl.zeros([tiles.rows], tl.float32))
        if tiles.has_headroom:
            row_max = softmax.maximum_with(scores, state.row_max, site, True)
            row_max = tl.where((row_max > _LEAST_MODERATE) & (row_max < _MOST_MODERATE), 0.0, row_max)
            tile = softmax.weights_below(scores, row_max, site, True)
            state = Softmax(dots, row_max, tl.sum(tile, 1))
        else:
            tile, _, state = softmax.step(state, scores, site, True)
        if site.has_dropout:
            tile = tl.where(site.dropout_mask(None, item.at, query[:, None], key[None, :], captured), tile, 0.0)
        column = step * tiles.keys + tl.arange(0, tiles.keys)
        tl.store(stored_at(weights, tl.program_id(1) * tiles.rows + row, column, items), tile)
        maxima = _maxima_at(statistics, step, row, items, tiles)
        tl.store(maxima, state.row_max)
        tl.store(maxima + tiles.rows, state.row_sum)


@triton.jit
def _merged(statistics: tl.tensor, steps: tl.tensor, items: Items, tiles: tl.constexpr) -> tl.tuple:
    """The statistics of whole rows, with nothing `weighted`, and whether any weight is relative to another maximum."""
    # Several states for each row, which meet only at the end, since that takes shuffles.
    zeros = tl.zeros([_MERGED_STEPS, tiles.rows], tl.float32)
    state, least_max = softmax.start(zeros, zeros), zeros + float("inf")
    for first in range(0, steps, _MERGED_STEPS):
        step = first + tl.arange(0, _MERGED_STEPS)[:, None]
        maxima = _maxima_at(statistics, step, tl.arange(0, tiles.rows)[None, :], items, tiles)
        row_max = tl.load(maxima, step < steps, softmax.LOWEST)
        row_sum = tl.load(maxima + tiles.rows, step < steps, 0.0)
        state = softmax.merge_pairs(state, Softmax(zeros, row_max, row_sum))
        least_max = tl.where(row_sum == 0, least_max, tl.minimum(least_max, row_max))
    state = softmax.merge(state, None)
    maxima_differ = tl.max((least_max < state.row_max).to(tl.int32)) != 0
    return Softmax(zeros, tl.max(state.row_max, 0), tl.sum(state.row_sum, 0)), maxima_differ


class _Stored(NamedTuple):
    """What the first kernel left for an item."""

    weights: tl.tensor
    statistics: tl.tensor
    items: Items
    walk: tl.tuple
    schedule: ScheduleTable


@triton.jit
def _weighted(
    stored: _Stored, v: Operand, at: Head, row_max: tl.tensor, keys: tl.tensor, tiles: tl.constexpr
) -> tl.tensor:
    """P V, for this program's features. The weights are rescaled to `row_max`, unless that is None."""
    weights, statistics, items, walk, schedule = stored
    row, within = tl.arange(0, tiles.rows), tl.arange(0, tiles.depth)
    total = tl.zeros([tiles.rows, tiles.width], tl.float32)
    parts: tl.constexpr = tiles.keys // tiles.depth
    tl.assume(walk.steps * parts > 0)  # beside a path round the loop, ptxas would serialise the matmuls
    for count in range(walk.steps * parts):
        part = tl.cast(count, tl.int32)
        key = key_start(part // parts, walk, schedule, tiles) + part % parts * tiles.depth + within
        values = wide_rows(v, kv_head(at), key, keys, tiles.value_size)
        v_tile = load_features(values, tl.program_id(0) * tiles.width, tiles.width)
        tile = tl.load(stored_at(weights, tl.program_id(1) * tiles.rows + row, part * tiles.depth + within, items))
        if row_max is not None:
            own_max = tl.load(_maxima_at(statistics, part // parts, row, items, tiles))
            tile = (tile * softmax.decay_between(own_max, row_max)[:, None]).to(v_tile.dtype)
        total = matmul(tile, as_factor(v_tile, tiles.precision), total, tiles.precision)
    return total


@triton.jit
def fuseattn_wide_values(
    v: tl.tuple,
    out: tl.tuple,
    row_out: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    first_item: tl.tensor,
    items: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The programs along the grid's first axis divide the features."""
    items, schedule = Items(*items), ScheduleTable(*schedule)
    item, row = item_at(first_item + tl.program_id(1), items, tiles.rows), tl.arange(0, tiles.rows)
    walk, first_feature = _walk_of(item, captured, schedule, site, tiles), tl.program_id(0) * tiles.width
    state, maxima_differ = _merged(statistics, walk.steps, items, tiles)
    stored = _Stored(weights, statistics, items, walk, schedule)
    if maxima_differ if tiles.has_headroom else site.has_softmax:
        total = _weighted(stored, Operand(*v), item.at, state.row_max, captured[KV_LEN], tiles)
    else:
        total = _weighted(stored, Operand(*v), item.at, None, captured[KV_LEN], tiles)
    state, query = softmax.as_columns(softmax.with_weighted(state, total)), item.first_query + row[:, None]
    feature = first_feature + tl.arange(0, tiles.width)[None, :]
    store_results(state, Operand(*out), Operand(*row_out), item.at, query, feature, captured, site, first_feature)
