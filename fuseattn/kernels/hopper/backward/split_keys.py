"""The steps for heads of up to 128. Each warpgroup holds dK and dV for 64 keys of its own.

`kernels/backward/scores.py` has the equations.
"""

from ...backward.row_stats import DELTA_WORD
from ..primitives.gluon import await_matmuls, gl, jit
from ..primitives.matmuls import ROWS, as_operand
from .d_q import load_carried, place_of, send_d_q, start_d_q
from .operands import await_step, k_and_v, q_and_d_out, rows_of_chunks, start_adding, start_product
from .scores import gradients_of, row_stat, tile_of, weights_of
from .state import Counts, Progress, Step, Warpgroup, Work


@jit
def _start_products(wg: Warpgroup, work: Work, count: gl.tensor, FIRST: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """The dot products and dP, for some of the step's queries."""
    q, d_out = q_and_d_out(wg, count, FIRST, SIZE)
    k, v = k_and_v(wg, work, count)
    dots = start_product(rows_of_chunks(k, wg.number * ROWS, ROWS), q)
    return dots, start_product(rows_of_chunks(v, wg.number * ROWS, ROWS), d_out)


@jit
def _gradients(
    wg: Warpgroup,
    work: Work,
    step: Step,
    dots: gl.tensor,
    d_weights: gl.base_value,
    MASKED: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """P and dS, in 16 bits. dP is still in flight."""
    site: gl.constexpr = wg.site
    tile = tile_of(wg, work, step, dots, FIRST)
    weights, derivative = weights_of(wg, work, step, tile, MASKED, FIRST)
    if site.masked_derivative_varies if MASKED else site.unmasked_derivative_varies:
        d_weights = await_matmuls(0, d_weights)  # before the exponentials: a third tile would not fit the registers
    else:
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the exponentials.
        wg.channels.queries.await_filled(step.counts.queries)
        d_weights, weights = await_matmuls(0, d_weights, weights)
    delta = row_stat(wg, step, DELTA_WORD, dots, FIRST)
    weights, d_scores = gradients_of(wg, tile, weights, derivative, d_weights, delta, MASKED)
    return weights.to(wg.channels.queries.dtype), d_scores.to(wg.channels.queries.dtype)


@jit
def _share_d_scores(wg: Warpgroup, parts: gl.tuple, count: gl.tensor) -> None:
    wg.exchange.await_turn(count, wg.number)
    buffer = wg.exchange.buffers.index(count & 1).slice(wg.number * ROWS, ROWS)
    for n in gl.static_range(len(parts)):
        buffer.slice(n * parts[n].shape[1], parts[n].shape[1], dim=1).store(parts[n])
    wg.exchange.end_turn(wg.number)


@jit
def take_step(wg: Warpgroup, work: Work, progress: Progress, number: gl.tensor, MASKED: gl.constexpr) -> Progress:
    """If its scores would crowd the registers, it takes the queries in two parts."""
    site: gl.constexpr = wg.site
    tiles: gl.constexpr = wg.tiles
    part: gl.constexpr = tiles.step if (site.masked_is_light if MASKED else site.unmasked_is_light) else ROWS
    d_k, d_v, last_place = progress.d_k, progress.d_v, progress.last_place
    count, staged_count = progress.counts
    step = await_step(wg, work, number, progress.counts)
    dots, d_weights = _start_products(wg, work, count, 0, part)
    weights, d_scores = _gradients(wg, work, step, await_matmuls(len(d_v), dots), d_weights, MASKED, 0)
    parts = (d_scores,)
    if part < tiles.step:
        q, d_out = q_and_d_out(wg, count, 0, part)
        weights, d_scores = as_operand(weights, d_v[0]), as_operand(d_scores, d_k[0])
        d_v = start_adding(d_v, weights, d_out)
        d_k = start_adding(d_k, d_scores, q)
        dots, d_weights = _start_products(wg, work, count, part, part)
        dots, d_v, d_k, _, _ = await_matmuls(len(d_v), dots, d_v, d_k, weights, d_scores)
        weights, d_scores = _gradients(wg, work, step, dots, d_weights, MASKED, part)
        parts += (d_scores,)
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        wg.channels.staged.release(staged_count, wg.number)
        staged_count += 1
    q, d_out = q_and_d_out(wg, count, tiles.step - part, part)
    weights, d_scores = as_operand(weights, d_v[0]), as_operand(d_scores, d_k[0])
    carried = load_carried(wg, work, last_place if wg.number == 0 else number) if tiles.d_q_exit == "carry" else None
    d_v = start_adding(d_v, weights, d_out)
    if tiles.computes_d_q:
        _share_d_scores(wg, parts, count)
        d_q = start_d_q(wg, work, count, carried)
        d_k = start_adding(d_k, d_scores, q)
        d_q, d_v, _ = await_matmuls(len(d_k), d_q, d_v, weights)
        place = place_of(wg, step, number)
        send_d_q(wg, work, d_q, last_place if wg.number == 0 else place)
        d_k, _ = await_matmuls(0, d_k, d_scores)
        last_place = place
    else:
        d_k = start_adding(d_k, d_scores, q)
        d_v, d_k, _, _ = await_matmuls(0, d_v, d_k, weights, d_scores)
    wg.channels.queries.release(count)
    return Progress(d_k, d_v, Counts(count + 1, staged_count), last_place)
