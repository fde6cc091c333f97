"""A warpgroup's steps through the tiles of keys, as a pipeline. `common/softmax.py` has the equations.

    first_step   S[0] = Q K[0]^T                                   P[0] = exp(S[0] - row_max)
    step n       S[n] = Q K[n]^T    weighted += P[n-1] V[n-1]      P[n] = exp(S[n] - row_max)
    last_step                       weighted += P[n] V[n]

So the tensor cores can multiply the previous weights by V while the warpgroup computes the next ones.
"""

from typing import NamedTuple

from ...common.softmax import Softmax, weigh, weights_below, with_weighted
from ..primitives.channels import Channel
from ..primitives.gluon import await_matmuls, gl, jit, warpgroup_mma
from ..primitives.matmuls import as_operand, by_row, opaque_to_compiler, pack, unpack, zeros
from ..primitives.softmax import are_too_large, decayed, lowest_maxima, rescaled, thread_sums
from .pingpong import await_pingpong_barrier, signal_pingpong_barrier
from .scores import after_dropout, first_dots, release_staged, scores_of, start_dots, start_words, words_of
from .state import Counts, Item, Warpgroup, next_tile


class Pipeline(NamedTuple):
    """The state between two steps."""

    counts: Counts  # of the latest tile of K and V, and of the next staged one
    packed: gl.tensor  # that tile's P, which is yet to meet its V
    softmax: Softmax  # its sum includes that P, and `weighted` does not


class _Values(NamedTuple):
    """The registers of weighted += P V."""

    weights: gl.tensor
    weighted: gl.tuple


@jit
def _nothing_weighted(v: Channel) -> gl.tuple:
    return [zeros(chunk.shape[-1]) for chunk in v.buffers]


@jit
def _start_values(v: Channel, weights: gl.tensor, weighted: gl.tuple, count: gl.tensor) -> gl.tuple:
    """Starts weighted += P V."""
    chunks = v.tiles(v.await_filled(count))
    pending = ()
    for n in gl.static_range(len(chunks)):
        pending += (warpgroup_mma(as_operand(weights, weighted[n]), chunks[n], weighted[n], is_async=True),)
    return pending


@jit
def _multiply(wg: Warpgroup, item: Item, pipeline: Pipeline, step: gl.tensor, MASKED: gl.constexpr) -> gl.tuple:
    """Both matmuls of a step. Returns the next Q K^T, its mask's words, and the previous P V.

    If the softmax is to overlap the latter, that is still in flight, and must go to `await_values`.
    """
    k, v, count, weighted = wg.channels.k, wg.channels.v, pipeline.counts.kv, pipeline.softmax.weighted
    weights = unpack(pipeline.packed, v.dtype)
    started = start_words(wg, item, step, MASKED)
    k.await_filled(count + 1)
    await_pingpong_barrier(wg)
    if wg.tiles.overlap == "none":  # the dot products can then take the weights' registers
        weights, weighted = await_matmuls(0, weights, _start_values(v, weights, weighted, count))
        dots = start_dots(wg, item, count + 1)
    else:
        dots = start_dots(wg, item, count + 1)
        weighted = _start_values(v, weights, weighted, count)
    signal_pingpong_barrier(wg)
    words = words_of(wg, item, started)
    if wg.tiles.overlap == "softmax":
        dots = await_matmuls(len(weighted), dots)
    else:
        dots, weights, weighted = await_matmuls(0, dots, weights, weighted)
        v.release(count)
    k.release(count + 1)
    return dots, words, _Values(weights, weighted)


@jit
def await_values(v: Channel, count: gl.tensor, overlapped: gl.base_value, in_flight: gl.base_value) -> gl.tuple:
    """Ends a P V, but only after `overlapped` has been computed. Returns its last two arguments."""
    # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the softmax.
    v.await_filled(count)
    overlapped, in_flight = await_matmuls(0, overlapped, in_flight)
    v.release(count)
    return overlapped, in_flight


@jit
def _weigh_next_tile(
    wg: Warpgroup, item: Item, pipeline: Pipeline, row_max: gl.tensor, step: gl.tensor, MASKED: gl.constexpr
) -> gl.tuple:
    """A step, but for adding the new tile to the earlier ones.

    Returns the state of the earlier tiles, the decay from `row_max` to the new maximum, and a pipeline that holds the
    new tile alone.
    """
    dots, words, values = _multiply(wg, item, pipeline, step, MASKED)
    counts = next_tile(pipeline.counts)
    weights, decay, row_max = weigh(scores_of(wg, item, dots, words, step, counts, MASKED), row_max, wg.site, MASKED)
    counts = release_staged(wg, counts, MASKED)
    weights, sums = after_dropout(wg, item, weights, step, counts.kv), thread_sums(weights)
    v = wg.channels.v
    if wg.tiles.overlap == "softmax":
        overlapped, values = await_values(v, pipeline.counts.kv, (weights, sums), values)
        weights, sums = overlapped
    latest = Pipeline(counts, pack(weights, v.dtype), Softmax(_nothing_weighted(v), row_max, sums))
    return with_weighted(pipeline.softmax, values.weighted), decay, latest


@jit
def _exact_step(wg: Warpgroup, item: Item, pipeline: Pipeline, step: gl.tensor, MASKED: gl.constexpr) -> Pipeline:
    earlier, decay, latest = _weigh_next_tile(wg, item, pipeline, pipeline.softmax.row_max, step, MASKED)
    row_sum = earlier.row_sum * by_row(decay, earlier.row_sum) + latest.softmax.row_sum
    state = Softmax(decayed(earlier.weighted, decay), latest.softmax.row_max, row_sum)
    return Pipeline(latest.counts, latest.packed, state)


@jit
def _lazy_step(wg: Warpgroup, item: Item, pipeline: Pipeline, step: gl.tensor, MASKED: gl.constexpr) -> Pipeline:
    """Keeps the maxima that the rows have, with no search and no rescaling, unless a weight then grows too large.

    Floating point is as precise above one as below it, so this loses nothing.
    """
    site: gl.constexpr = wg.site
    v, count, state = wg.channels.v, pipeline.counts.kv, pipeline.softmax
    dots, words, values = _multiply(wg, item, pipeline, step, MASKED)
    counts = next_tile(pipeline.counts)
    scores = scores_of(wg, item, dots, words, step, counts, MASKED)
    weights = weights_below(scores, state.row_max, site, MASKED)
    packed, sums = pack(weights, v.dtype), thread_sums(weights)
    overflows = are_too_large(sums, site, v.dtype)
    if wg.tiles.overlap == "softmax":
        packed, values = await_values(v, count, packed, values)
        # A real copy. Else ptxas would pack into the registers that the matmul was reading, and serialise them all.
        packed = opaque_to_compiler(packed, count)
    counts = release_staged(wg, counts, MASKED)
    state = with_weighted(state, values.weighted)
    if overflows:  # each warp decides for itself, so nothing here may wait for another
        exact, decay, new_max = weigh(scores, state.row_max, site, MASKED)
        packed, sums = pack(exact, v.dtype), thread_sums(exact)
        state = rescaled(state, decay, new_max)
    return Pipeline(counts, packed, Softmax(state.weighted, state.row_max, state.row_sum + sums))


@jit
def first_step(wg: Warpgroup, item: Item, counts: Counts) -> Pipeline:
    """Fills the pipeline."""
    masked: gl.constexpr = wg.tiles.any_masked
    v, step = wg.channels.v, gl.to_tensor(0)
    dots, words = first_dots(wg, item, counts.kv)
    scores = scores_of(wg, item, dots, words, step, counts, masked)
    weights, _, row_max = weigh(scores, lowest_maxima(wg.tiles.keys), wg.site, masked)
    counts = release_staged(wg, counts, masked)
    packed = pack(after_dropout(wg, item, weights, step, counts.kv), v.dtype)
    return Pipeline(counts, packed, Softmax(_nothing_weighted(v), row_max, thread_sums(weights)))


@jit
def sweep(
    wg: Warpgroup, item: Item, pipeline: Pipeline, first: gl.tensor, end: gl.tensor, MASKED: gl.constexpr
) -> Pipeline:
    for step in range(first, end):
        if wg.tiles.lazy_masked if MASKED else wg.tiles.lazy:
            pipeline = _lazy_step(wg, item, pipeline, step, MASKED)
        else:
            pipeline = _exact_step(wg, item, pipeline, step, MASKED)
    return pipeline


@jit
def last_step(wg: Warpgroup, pipeline: Pipeline) -> Softmax:
    """Drains the pipeline."""
    v, count = wg.channels.v, pipeline.counts.kv
    weights = unpack(pipeline.packed, v.dtype)
    pending = _start_values(v, weights, pipeline.softmax.weighted, opaque_to_compiler(count, count))
    _, weighted = await_matmuls(0, weights, pending)
    v.release(count)
    return with_weighted(pipeline.softmax, weighted)


@jit
def step_into_item(wg: Warpgroup, item: Item, pipeline: Pipeline) -> gl.tuple:
    """The previous item's last step and this one's first, in one. Returns that item's state, and the pipeline."""
    row_max = lowest_maxima(wg.tiles.keys)
    finished, _, pipeline = _weigh_next_tile(wg, item, pipeline, row_max, gl.to_tensor(0), wg.tiles.any_masked)
    return finished, pipeline
