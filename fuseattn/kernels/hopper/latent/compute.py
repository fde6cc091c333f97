"""The two computing warpgroups. The leader computes the softmax, and each sums half of the values' features."""

from ...codegen.contract import ScoreInputs
from ...codegen.helpers import select
from ...common import softmax
from ...common.coordinates import Q_LEN, rows_of
from ...common.softmax import Softmax
from ...common.walk import key_start
from ...portable.decode.kernel import store_part
from ...portable.decode.stream_k import Segment, packed_rows
from ..primitives.gluon import await_matmuls, barrier, fence_async_shared, gl, jit, warpgroup_mma
from ..primitives.matmuls import ROWS, as_operand, by_row, zeros
from .state import DECAY, ROW_MAX, ROW_SUM, Counts, Program


@jit
def _load_queries(
    program: Program, segment: Segment, buffer: gl.shared_memory_descriptor, FIRST: gl.constexpr, SIZE: gl.constexpr
) -> None:
    """`SIZE` features from the `FIRST` on."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None], program.tiles)
    feature = FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = rows_of(program.q, at, query, feature)
    buffer.store(gl.load(pointers, (query < program.batch.captured[Q_LEN]) & (feature < FIRST + SIZE), 0.0))
    fence_async_shared()
    barrier()


@jit
def _half(v: gl.shared_memory_descriptor, W: gl.constexpr) -> gl.shared_memory_descriptor:
    return v.slice(W * v.shape[1] // 2, v.shape[1] // 2, dim=1)


@jit
def _store_half(program: Program, segment: Segment, state: Softmax, W: gl.constexpr) -> None:
    weighted = state.weighted
    layout: gl.constexpr = weighted.type.layout
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None], program.tiles)
    feature = W * weighted.shape[1] + gl.arange(0, weighted.shape[1], gl.SliceLayout(0, layout))[None, :]
    columns = Softmax(weighted, by_row(state.row_max, weighted), by_row(state.row_sum, weighted))
    captured = program.batch.captured
    store_part(columns, program.results, at, query, feature, segment.part, captured, program.site, program.tiles)


@jit
def lead(program: Program, segment: Segment, earlier: Counts) -> None:
    site: gl.constexpr = program.site
    tiles: gl.constexpr = program.tiles
    cache, exchange, captured = program.cache, program.exchange, program.batch.captured
    _load_queries(program, segment, program.q_for_values, 0, tiles.value_size)
    _load_queries(program, segment, program.q_for_keys, tiles.value_size, tiles.key_size)
    layout: gl.constexpr = zeros(tiles.keys).type.layout
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None], tiles)
    state = softmax.start(zeros(tiles.value_width // 2), gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout)))
    for step in range(segment.first_step, segment.end_step):
        count = earlier.tiles + step - segment.first_step
        first_key = key_start(step, segment.walk, program.batch.schedule, tiles)
        key = first_key + gl.arange(0, tiles.keys, gl.SliceLayout(0, layout))[None, :]
        v, k = cache.tiles(cache.await_filled(count))
        dots = warpgroup_mma(program.q_for_values, v.permute([1, 0]), zeros(tiles.keys), use_acc=False, is_async=True)
        dots = await_matmuls(0, warpgroup_mma(program.q_for_keys, k.permute([1, 0]), dots, is_async=True))
        scores = site.masked(ScoreInputs(dots), at, query, key, captured)
        weights, decay, state = softmax.step(state, scores, site, True)
        if site.has_dropout:
            weights = select(site.dropout_mask(None, at, query, key, captured), weights, 0.0)
        weights = weights.to(v.dtype)
        exchange.await_free(earlier.messages + step - segment.first_step)
        exchange.weights.store(weights)
        exchange.rows.index(DECAY).store(decay)
        exchange.send()
        operand = as_operand(weights, state.weighted)
        pending = warpgroup_mma(operand, _half(v, 0), state.weighted * by_row(decay, state.weighted), is_async=True)
        weighted, _ = await_matmuls(0, pending, operand)
        state = softmax.with_weighted(state, weighted)
        cache.release(count)
    exchange.await_free(earlier.messages + segment.end_step - segment.first_step)
    exchange.rows.index(ROW_MAX).store(state.row_max)
    exchange.rows.index(ROW_SUM).store(state.row_sum)
    exchange.send()
    _store_half(program, segment, state, 0)


@jit
def follow(program: Program, segment: Segment, earlier: Counts) -> None:
    cache, exchange = program.cache, program.exchange
    weighted = zeros(program.tiles.value_width // 2)
    rows: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    steps = segment.end_step - segment.first_step
    for step in range(steps):
        count = earlier.tiles + step
        slot = cache.await_filled(count)
        exchange.await_filled(earlier.messages + step)
        weighted *= exchange.rows.index(DECAY).load(rows)[:, None]
        v, _ = cache.tiles(slot)
        weighted = await_matmuls(0, warpgroup_mma(exchange.weights, _half(v, 1), weighted, is_async=True))
        exchange.release()
        cache.release(count)
    exchange.await_filled(earlier.messages + steps)
    state = Softmax(weighted, exchange.rows.index(ROW_MAX).load(rows), exchange.rows.index(ROW_SUM).load(rows))
    exchange.release()
    _store_half(program, segment, state, 1)
