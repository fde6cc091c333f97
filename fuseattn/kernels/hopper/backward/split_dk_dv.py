"""The steps for wider heads. Both warpgroups take the same 64 keys, and each holds one gradient.

    warpgroup 0:  S = K Q^T      writes P * score' to the exchange           dV += P dO
    warpgroup 1:  dP = V dO^T    turns that into dS, in the same buffer      dK += dS Q

Only warpgroup 0 evaluates the score, so only it has masked steps.
"""

from ...backward.row_stats import DELTA_WORD
from ...codegen.helpers import select
from ..primitives.gluon import await_matmuls, gl, jit
from ..primitives.matmuls import ROWS, as_operand, widened
from .d_q import place_of, send_d_q, start_d_q
from .operands import await_step, k_and_v, q_and_d_out, start_adding, start_product
from .scores import gradients_of, row_stat, start_words, tile_of, weights_of, words_of
from .state import Counts, Progress, Step, Warpgroup, Work, has_masked_steps, has_unmasked_steps


@jit
def _share_weights(
    wg: Warpgroup, work: Work, step: Step, dots: gl.tensor, words: gl.tuple, MASKED: gl.constexpr
) -> gl.tensor:
    """Returns P after dropout, in 16 bits."""
    site: gl.constexpr = wg.site
    tile = tile_of(wg, work, step, dots, words, 0)
    weights, derivative = weights_of(wg, work, step, tile, MASKED, 0)
    shared = weights
    if not site.has_softmax:
        shared = gl.where(True, derivative, weights)  # broadcast to the tile
    elif site.masked_derivative_varies if MASKED else site.unmasked_derivative_varies:
        if MASKED and wg.tiles.needs_bounds_check:  # past the end, a derivative may be infinite
            shared = gl.where(weights == 0, 0.0, weights * derivative)
        else:
            shared = weights * derivative
    if site.has_dropout:
        at, query, key = tile.indices
        weights = select(site.dropout_mask(tile.inputs, at, query, key, wg.captured), weights, 0.0)
    buffer = wg.exchange.buffers.index(step.counts.queries & 1)
    wg.exchange.await_turn(step.counts.queries, 0)
    buffer.store(shared.to(buffer.dtype))
    wg.exchange.end_turn(0)
    return weights.to(buffer.dtype)


@jit
def _share_d_scores(wg: Warpgroup, work: Work, step: Step, d_weights: gl.tensor) -> gl.tensor:
    """Returns dS, in 16 bits."""
    tile = tile_of(wg, work, step, d_weights, (), 0)
    delta = row_stat(wg, step, DELTA_WORD, d_weights, 0)
    buffer = wg.exchange.buffers.index(step.counts.queries & 1)
    wg.exchange.await_turn(step.counts.queries, 1)
    shared = widened(buffer.load(d_weights.type.layout)).to(gl.float32)
    _, d_scores = gradients_of(wg, tile, shared, 1.0 if wg.site.has_softmax else shared, d_weights, delta, False)
    d_scores = d_scores.to(buffer.dtype)
    if wg.tiles.computes_d_q:
        buffer.store(d_scores)
    wg.exchange.end_turn(1)
    return d_scores


@jit
def _take_step(wg: Warpgroup, work: Work, progress: Progress, number: gl.tensor, MASKED: gl.constexpr) -> Progress:
    count, last_place = progress.counts.queries, progress.last_place
    step = await_step(wg, work, number, progress.counts)
    q, d_out = q_and_d_out(wg, count, 0, ROWS)
    k, v = k_and_v(wg, work, count)
    if wg.number == 0:
        started = start_words(wg, work, step.at, step.first_query, MASKED)
        dots = start_product(k, q)
        words = words_of(wg, started)
        weights = _share_weights(wg, work, step, await_matmuls(0, dots), words, MASKED)
        left, right, total = weights, d_out, progress.d_v
    else:
        d_scores = _share_d_scores(wg, work, step, await_matmuls(0, start_product(v, d_out)))
        left, right, total = d_scores, q, progress.d_k
    left = as_operand(left, total[0])
    total = start_adding(total, left, right)
    if wg.tiles.computes_d_q:
        d_q = start_d_q(wg, work, count, None)
    total, _ = await_matmuls(1 if wg.tiles.computes_d_q else 0, total, left)
    wg.channels.queries.release(count)
    if wg.tiles.computes_d_q:
        place = place_of(wg, step, number)
        send_d_q(wg, work, await_matmuls(0, d_q), last_place if wg.number == 0 else place)
        last_place = place
    counts = Counts(count + 1, progress.counts.staged)
    return Progress(None, total, counts, last_place) if wg.number == 0 else Progress(total, None, counts, last_place)


@jit
def sweep(
    wg: Warpgroup, work: Work, progress: Progress, first: gl.tensor, first_unmasked: gl.tensor, end: gl.tensor
) -> Progress:
    """A lap of an item's steps."""
    if wg.number == 0 and has_masked_steps(wg.site, wg.tiles):
        for number in range(first, first_unmasked):
            progress = _take_step(wg, work, progress, number, True)
    if wg.number == 1 or has_unmasked_steps(wg.tiles):
        for number in range(first_unmasked if wg.number == 0 else first, end):
            progress = _take_step(wg, work, progress, number, False)
    return progress
