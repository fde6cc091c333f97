"""Tiled prefill in plain Triton, for any GPU, stride, type and head size. Decode reuses its parts."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.contract import Head, ScoreInputs
from ...common import lazy_walk, softmax
from ...common.coordinates import KV_LEN, Q_LEN, V_DIM, aligned, head_of, kv_head, rows_of
from ...common.matmul import as_factor, dot_products, matmul
from ...common.residual import residual_places, residual_words
from ...common.rows import computed_rows, load_rows
from ...common.signature import Grid, Operand, ScheduleTable
from ...common.softmax import Softmax
from ...common.walk import key_start, plan_walk


class Queries(NamedTuple):
    """A latent key is its value followed by K, so S = for_keys K^T + for_values V^T."""

    for_keys: tl.tensor
    for_values: tl.tensor  # unused unless the keys are latent


class Work(NamedTuple):
    """What stays the same as a tile of queries walks through the keys."""

    q: Queries
    k: Operand
    v: Operand
    schedule: ScheduleTable
    walk: tl.tuple
    at: Head
    query: tl.tensor


class _KeyTile(NamedTuple):
    at: Head
    start: tl.tensor
    key: tl.tensor
    nearest: tl.tensor  # the last key in place of those past the end


@triton.jit
def _load_tile(
    function: tl.constexpr,
    operand: Operand,
    first: tl.tensor,
    keys: _KeyTile,
    captured: tl.tuple,
    PIECE: tl.constexpr,
    IN_FLOAT16: tl.constexpr,
    SIZE: tl.constexpr,
    GUARD: tl.constexpr,
) -> tl.tensor:
    """Of K or V. `first` points to the tile that starts at key zero."""
    if PIECE:
        dtype: tl.constexpr = tl.float16 if IN_FLOAT16 else operand.pointer.dtype.element_ty
        tile = computed_rows(function, keys.at, keys.nearest, captured, dtype, PIECE, first.shape[1])
    else:
        pointers = first + keys.start.to(tl.int64) * aligned(operand.row_stride, operand)
        tile = load_rows(pointers, keys.key < captured[KV_LEN], SIZE, GUARD)
    return tile


@triton.jit
def _load_features(
    q: Operand,
    at: Head,
    query: tl.tensor,
    captured: tl.tuple,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    feature = tl.arange(0, WIDTH)[None, :]
    pointers = rows_of(q, at, query[:, None], feature + FIRST)
    return tl.load(pointers, (query[:, None] < captured[Q_LEN]) & (feature < SIZE), 0.0)


@triton.jit
def load_queries(
    q: Operand, at: Head, query: tl.tensor, captured: tl.tuple, site: tl.constexpr, tiles: tl.constexpr
) -> Queries:
    if site.q_piece:
        rows = computed_rows(site.q, at, query, captured, q.pointer.dtype.element_ty, site.q_piece, tiles.key_width)
    else:
        first: tl.constexpr = tiles.value_size if site.latent else 0
        rows = _load_features(q, at, query, captured, first, tiles.key_size, tiles.key_width)
    for_values = rows
    if site.latent and not site.q_piece:
        for_values = _load_features(q, at, query, captured, 0, tiles.value_size, tiles.value_width)
    return Queries(rows, for_values)


@triton.jit
def _in_float16(q: tl.tensor) -> tl.tuple:
    """Returns q / scale and the scale: a power of two for each row, so that float16 holds the quotient exactly."""
    largest = tl.max(tl.abs(q.to(tl.float32)), 1, keep_dims=True).to(tl.int32, bitcast=True)
    scale = tl.maximum((largest & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-100) * 2.0**-12
    return (q.to(tl.float32) / scale).to(tl.float16), scale


@triton.jit
def no_keys_yet(tiles: tl.constexpr) -> Softmax:
    return softmax.start(tl.zeros([tiles.rows, tiles.value_width], tl.float32), tl.zeros([tiles.rows], tl.float32))


@triton.jit
def sweep(
    state: Softmax,
    work: Work,
    first_step: tl.tensor,
    end_step: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
    LAZY: tl.constexpr = False,
) -> Softmax:
    q, k, v, at, query = work.q.for_keys, work.k, work.v, work.at, work.query
    q_scale = 1.0
    if site.k_in_float16 and q.dtype != tl.float16:
        q, q_scale = _in_float16(q)
    offsets = tl.arange(0, tiles.keys)
    shared = kv_head(at)
    k_first = rows_of(k, shared, offsets[:, None], tl.arange(0, tiles.key_width)[None, :])
    v_first = rows_of(v, shared, offsets[:, None], tl.arange(0, tiles.value_width)[None, :])
    guard: tl.constexpr = MASKED and tiles.needs_bounds_check
    latent: tl.constexpr = site.latent and not site.q_piece
    early_v: tl.constexpr = latent or tiles.tiles_differ  # then they must not take turns in a buffer: `miscompiles.py`
    sums = tl.zeros([tiles.rows, 8], tl.float32)  # of a lazy walk: each thread's own, which need no shuffles
    for step in range(first_step, end_step):
        start = key_start(step, work.walk, work.schedule, tiles)
        key = start + offsets
        keys = _KeyTile(shared, start, key, tl.minimum(key, captured[KV_LEN] - 1) if guard else key)
        k_tile = _load_tile(site.k, k, k_first, keys, captured, site.k_piece, site.k_in_float16, tiles.key_size, guard)
        if early_v:
            v_tile = _load_tile(
                site.v, v, v_first, keys, captured, site.v_piece, site.v_in_float16, tiles.value_size, guard
            )
            values = as_factor(v_tile, tiles.precision)
        dots = dot_products(q, k_tile, None, tiles.precision, ANY_ORDER=not site.has_row_outputs)
        if latent:
            dots = dot_products(work.q.for_values, v_tile, dots, tiles.precision)
        if site.k_scaled != "":
            dots *= site.k_scale(shared, keys.nearest[None, :], captured) * q_scale
        if MASKED:
            scores = site.masked(ScoreInputs(dots), at, query[:, None], key[None, :], captured)
        else:
            scores = site.unmasked(ScoreInputs(dots), at, query[:, None], key[None, :], captured)
        if LAZY:
            weights = softmax.weights_below(scores, state.row_max, site, MASKED)
            sums += tl.sum(weights.reshape([tiles.rows, tiles.keys // 8, 8]), 1)
        else:
            weights, decay, state = softmax.step(state, scores, site, MASKED)
        if site.has_dropout:
            weights = tl.where(site.dropout_mask(None, at, query[:, None], key[None, :], captured), weights, 0.0)
        if not early_v:
            v_tile = _load_tile(
                site.v, v, v_first, keys, captured, site.v_piece, site.v_in_float16, tiles.value_size, guard
            )
            values = as_factor(v_tile, tiles.precision)
        if site.v_scaled == "each key":
            weights *= site.v_scale(shared, keys.nearest[None, :], captured)
        weights = weights.to(v_tile.dtype)
        earlier = state.weighted if LAZY else state.weighted * decay[:, None]
        state = softmax.with_weighted(state, matmul(weights, values, earlier, tiles.precision))
    return Softmax(state.weighted, state.row_max, state.row_sum + tl.sum(sums, 1)) if LAZY else state


@triton.jit
def _walk_lazily(work: Work, captured: tl.tuple, site: tl.constexpr, tiles: tl.constexpr) -> Softmax:
    masked_steps, steps = tl.maximum(work.walk.masked_steps, 1), work.walk.steps
    state = lazy_walk.after_first_step(sweep(no_keys_yet(tiles), work, 0, 1, captured, site, tiles, True))
    state = sweep(state, work, 1, masked_steps, captured, site, tiles, True, True)
    state = sweep(state, work, masked_steps, steps, captured, site, tiles, False, True)
    if lazy_walk.is_spoilt(state, work.query < captured[Q_LEN], work.v.pointer.dtype.element_ty):
        state = sweep(no_keys_yet(tiles), work, 0, steps, captured, site, tiles, True)
    return state


@triton.jit
def store_results(
    state: Softmax,
    out: Operand,
    row_out: Operand,
    at: Head,
    query: tl.tensor,
    feature: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    first_feature: tl.tensor = 0,
) -> None:
    """`query` and the state's statistics are columns, and `feature` is a row."""
    weighted, row_max, row_sum = softmax.finish(state)
    if site.v_scaled == "once":
        weighted *= site.v_scale(at, query, captured)
    result = site.output(weighted, row_max, row_sum, at, query, feature, captured)
    inside = (query < captured[Q_LEN]) & (feature < aligned(captured[V_DIM], out))
    tl.store(rows_of(out, at, query, feature), result, inside)
    if site.residual_shift:
        word = first_feature // 4 + tl.arange(0, feature.shape[1] // 4)[None, :]
        pointers, exists = residual_places(rows_of(row_out, at, query, query * 0), word, captured[V_DIM])
        tl.store(pointers, residual_words(result, site.residual_shift), (query < captured[Q_LEN]) & exists)
    if site.has_row_outputs:
        rows = site.row_outputs(row_max, row_sum, at, query, captured)
        for n in tl.static_range(len(rows)):
            tl.store(rows_of(row_out, at, query, query * 0 + n), rows[n], query < captured[Q_LEN])


@triton.jit
def fuseattn_prefill(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    row_out: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    q, k, v, out, row_out = Operand(*q), Operand(*k), Operand(*v), Operand(*out), Operand(*row_out)
    grid, schedule = Grid(*grid), ScheduleTable(*schedule)
    at = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups)
    first = (grid.tiles - 1 - tl.program_id(0) % grid.tiles) * tiles.rows  # late queries tend to see more keys
    query = first + tl.arange(0, tiles.rows)
    walk = plan_walk(at, first, tl.minimum(first + tiles.rows, captured[Q_LEN]) - 1, captured, schedule, site, tiles)
    work = Work(load_queries(q, at, query, captured, site, tiles), k, v, schedule, walk, at, query)
    if tiles.lazy:
        state = _walk_lazily(work, captured, site, tiles)
    else:
        state = sweep(no_keys_yet(tiles), work, 0, walk.masked_steps, captured, site, tiles, True)
        state = sweep(state, work, walk.masked_steps, walk.steps, captured, site, tiles, False)
    feature = tl.arange(0, tiles.value_width)[None, :]
    store_results(softmax.as_columns(state), out, row_out, at, query[:, None], feature, captured, site)
