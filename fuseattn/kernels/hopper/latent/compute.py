"""The two computing warpgroups. The leader computes the softmax, and each sums half of the values' features.

The follower stays a step behind, so that the tensor cores have work during the softmax:

    leader     Q K(n)^T   softmax(n)            P(n) V_left   Q K(n+1)^T   softmax(n+1)
    follower              P(n-1) V_right                                   P(n) V_right
"""

from ...codegen.contract import ScoreInputs
from ...codegen.helpers import select
from ...common import softmax
from ...common.softmax import Softmax
from ...common.walk import key_start
from ...portable.decode.stream_k import Segment, packed_rows
from ..primitives.channels import Channel
from ..primitives.gluon import await_matmuls, constexpr_function, gl, jit, warpgroup_mma
from ..primitives.matmuls import ROWS, as_operand, opaque_to_compiler, pack, unpack, zeros
from ..primitives.softmax import any_above, are_too_large, lowest_maxima, rescaled, row_totals, thread_sums
from .queries import load_queries
from .results import store_half
from .state import DECAY, ROW_MAX, ROW_SUM, Counts, Program


@constexpr_function
def _differ(scale: float | None, other: float | None) -> bool:
    """Triton's own `!=` cannot compare None with a number."""
    return scale != other


@jit
def _no_sums(tiles: gl.constexpr) -> gl.tensor:
    """An accumulator for half of V. ptxas allows an instruction of 256 columns only with three warpgroups or fewer."""
    half: gl.constexpr = tiles.value_width // 2
    columns: gl.constexpr = min(half, 128) if tiles.gathers else half
    layout: gl.constexpr = zeros(columns).type.layout
    return gl.zeros([ROWS, half], gl.float32, layout)


@jit
def _add_dots(
    dots: gl.tensor,
    queries: gl.shared_memory_descriptor,
    channel: Channel,
    count: gl.tensor,
    FIRST: gl.constexpr = False,
) -> gl.tensor:
    """Starts the matmul over one channel's features."""
    (tile,) = channel.tiles(channel.await_filled(count))
    return warpgroup_mma(queries, tile.permute([1, 0]), dots, use_acc=not FIRST, is_async=True)


@jit
def _with_sums(state: Softmax, sums: gl.tensor) -> Softmax:
    return Softmax(state.weighted, state.row_max, state.row_sum + sums)


@jit
def _lazy_softmax(scores: gl.tensor, state: Softmax, site: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    """As in the prefill kernel. Returns P in 16 bits, the decay, and the state but for this tile's values."""
    weights, decay = softmax.weights_below(scores, state.row_max, site, True), gl.full_like(state.row_max, 1.0)
    packed, sums = pack(weights, dtype), thread_sums(weights)
    if are_too_large(sums, site, dtype):
        exact, decay, row_max = softmax.weigh(scores, state.row_max, site, True)
        packed, sums, state = pack(exact, dtype), thread_sums(exact), rescaled(state, decay, row_max)
    return unpack(packed, dtype), decay, _with_sums(state, sums)


@jit
def _weigh(
    program: Program, segment: Segment, earlier: Counts, step: gl.tensor, dots: gl.tensor, state: Softmax
) -> gl.tuple:
    """Starts the sum of the left half, and writes the follower's message. Returns the state, and the sum's operand."""
    site: gl.constexpr = program.site
    tiles: gl.constexpr = program.tiles
    layout: gl.constexpr = dots.type.layout
    cache, exchange, captured = program.cache, program.exchange, program.batch.captured
    count = earlier.tiles + step - segment.first_step
    cache.k.release(count)
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None], tiles)
    first_key = key_start(step, segment.walk, program.batch.schedule, tiles)
    key = first_key + gl.arange(0, tiles.keys, gl.SliceLayout(0, layout))[None, :]
    if _differ(site.masked_scale, site.unmasked_scale) or step < segment.walk.masked_steps:
        scores = site.masked(ScoreInputs(dots), at, query, key, captured).to(gl.float32)
    else:
        scores = site.unmasked(ScoreInputs(dots), at, query, key, captured).to(gl.float32)
    (left,) = cache.left.tiles(cache.left.slot(count))
    if tiles.lazy:
        weights, decay, state = _lazy_softmax(scores, state, site, left.dtype)
    else:
        weights, decay, row_max = softmax.weigh(scores, state.row_max, site, True)
        state = _with_sums(rescaled(state, decay, row_max), thread_sums(weights))
        if site.has_dropout:
            weights = select(site.dropout_mask(None, at, query, key, captured), weights, 0.0)
        weights = weights.to(left.dtype)
    operand = as_operand(weights, state.weighted[0])
    pending = warpgroup_mma(operand, left, state.weighted[0], is_async=True)
    exchange.await_free(earlier.messages + step - segment.first_step)
    exchange.weights.store(weights)
    exchange.rows.index(DECAY).store(decay)
    return softmax.with_weighted(state, (pending,)), operand


@jit
def lead(program: Program, segment: Segment, earlier: Counts) -> None:
    tiles: gl.constexpr = program.tiles
    queries, cache, exchange = program.queries, program.cache, program.exchange
    exchange.await_free(earlier.messages)  # until then, the follower stores its results through the queries' buffer
    load_queries(program, segment)
    state = Softmax((_no_sums(tiles),), lowest_maxima(tiles.keys), thread_sums(zeros(tiles.keys)))
    steps = segment.end_step - segment.first_step
    if steps > 0:
        first = _add_dots(zeros(tiles.keys), queries.k, cache.k, earlier.tiles, FIRST=True)
        first = _add_dots(first, queries.left, cache.left, earlier.tiles)
        dots = await_matmuls(0, _add_dots(first, queries.right, cache.right, earlier.tiles))
        for n in range(steps - 1):
            count = earlier.tiles + n
            summing, operand = _weigh(program, segment, earlier, segment.first_step + n, dots, state)
            # The short matmul over K goes first, so that the left half is freed as soon as its sum ends.
            pending = _add_dots(zeros(tiles.keys), queries.k, cache.k, count + 1, FIRST=True)
            weighted, _ = await_matmuls(1, summing.weighted, operand)
            state = softmax.with_weighted(summing, weighted)
            cache.left.release(count)
            pending = _add_dots(pending, queries.left, cache.left, count + 1)
            pending = _add_dots(pending, queries.right, cache.right, count + 1)
            exchange.send()  # only now, or the follower's matmul would delay these
            dots = await_matmuls(0, pending)
        before_last = Counts(opaque_to_compiler(earlier.tiles, steps), earlier.messages)
        last, last_operand = _weigh(program, segment, before_last, segment.end_step - 1, dots, state)
        exchange.send()
        total, _ = await_matmuls(0, last.weighted, last_operand)
        state = softmax.with_weighted(last, total)
        cache.left.release(earlier.tiles + steps - 1)
    state = row_totals(state)
    exchange.await_free(earlier.messages + steps)
    exchange.rows.index(ROW_MAX).store(state.row_max)
    exchange.rows.index(ROW_SUM).store(state.row_sum)
    exchange.send()
    store_half(program, segment, softmax.with_weighted(state, state.weighted[0]), 0)


@jit
def follow(program: Program, segment: Segment, earlier: Counts) -> None:
    channel, exchange = program.cache.right, program.exchange
    weighted = _no_sums(program.tiles)
    rows: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    steps = segment.end_step - segment.first_step
    for step in range(steps):
        count = earlier.tiles + step
        (right,) = channel.tiles(channel.await_filled(count))
        exchange.await_filled(earlier.messages + step)
        decay = exchange.rows.index(DECAY).load(rows)
        if any_above(1.0 - decay, 0.0):
            weighted *= decay[:, None]
        weighted = await_matmuls(0, warpgroup_mma(exchange.weights, right, weighted, is_async=True))
        channel.release(count)
        exchange.release()
    exchange.await_filled(earlier.messages + steps)
    state = Softmax(weighted, exchange.rows.index(ROW_MAX).load(rows), exchange.rows.index(ROW_SUM).load(rows))
    store_half(program, segment, state, 1)
    exchange.release()
