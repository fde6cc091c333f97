"""The steps for heads of up to 128. Each warpgroup holds dK and dV for 64 keys of its own.

`kernels/backward/scores.py` has the equations.
"""

from typing import Any, NamedTuple

from ...backward.row_stats import DELTA_WORD
from ..primitives.barriers import store_without_waiting
from ..primitives.gluon import await_matmuls, constexpr_function, gl, jit
from ..primitives.matmuls import ROWS, as_operand
from .d_q import give_up_d_q, load_carried, place_of, start_adding_d_q, start_d_q
from .operands import k_and_v, q_and_d_out, rows_of_chunks, start_adding, start_product
from .scores import gradients_of, row_stat, start_words, tile_of, weights_of, words_of
from .state import Counts, Progress, Step, Warpgroup, Work, has_masked_steps, has_unmasked_steps, locate_step

_DOTS, _D_WEIGHTS = gl.constexpr(0), gl.constexpr(1)  # K with Q, and V with dO


class _Scores(NamedTuple):
    """What the scores of a step's first part are made from."""

    dots: gl.tensor
    words: gl.tuple  # of a masked step


@constexpr_function
def _part(site: Any, tiles: Any, masked: bool) -> int:
    """If its scores would crowd the registers, a step takes its queries in two parts."""
    return tiles.step if (site.masked_is_light if masked else site.unmasked_is_light) else ROWS.value


@jit
def _start_product(
    wg: Warpgroup, work: Work, count: gl.tensor, WHICH: gl.constexpr, FIRST: gl.constexpr, SIZE: gl.constexpr
) -> gl.base_value:
    """The dot products or dP, for some of the step's queries."""
    own_keys = rows_of_chunks(k_and_v(wg, work, count)[WHICH], wg.number * ROWS, ROWS)
    return start_product(own_keys, q_and_d_out(wg, count, FIRST, SIZE)[WHICH])


@jit
def _locate(wg: Warpgroup, work: Work, number: gl.tensor) -> gl.tuple:
    """Past the item's end, it gives its last step."""
    return locate_step(work.item, gl.maximum(gl.minimum(number, work.item.steps.end - 1), 0), wg.schedule, wg.tiles)


@jit
def _start_dots(wg: Warpgroup, work: Work, number: gl.tensor, count: gl.tensor, MASKED: gl.constexpr) -> gl.base_value:
    """Of a step's first part. Past the item's end, it multiplies whatever the slot holds, which spares a branch."""
    wg.channels.queries.await_filled(count, pred=number < work.item.steps.end)
    return _start_product(wg, work, count, _DOTS, 0, _part(wg.site, wg.tiles, MASKED))


@jit
def _first_scores(wg: Warpgroup, work: Work, number: gl.tensor, count: gl.tensor, MASKED: gl.constexpr) -> _Scores:
    started = start_words(wg, work, *_locate(wg, work, number), MASKED)
    dots = _start_dots(wg, work, number, count, MASKED)
    words = words_of(wg, started)
    return _Scores(await_matmuls(0, dots), words)


@jit
def _gradients(
    wg: Warpgroup,
    work: Work,
    step: Step,
    scores: _Scores,
    d_weights: gl.base_value,
    MASKED: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """P and dS, in 16 bits. dP is still in flight."""
    site: gl.constexpr = wg.site
    tile = tile_of(wg, work, step, scores.dots, scores.words, FIRST)
    weights, derivative = weights_of(wg, work, step, tile, MASKED, FIRST)
    if site.masked_derivative_varies if MASKED else site.unmasked_derivative_varies:
        d_weights = await_matmuls(0, d_weights)  # before the exponentials: a third tile would not fit the registers
    else:
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the exponentials.
        wg.channels.queries.await_filled(step.counts.queries)
        d_weights, weights = await_matmuls(0, d_weights, weights)
    delta = row_stat(wg, step, DELTA_WORD, scores.dots, FIRST)
    weights, d_scores = gradients_of(wg, tile, weights, derivative, d_weights, delta, MASKED)
    return weights.to(wg.channels.queries.dtype), d_scores.to(wg.channels.queries.dtype)


@jit
def _share_d_scores(wg: Warpgroup, parts: gl.tuple, count: gl.tensor) -> None:
    wg.exchange.await_turn(count, wg.number)
    buffer = wg.exchange.buffers.index(count & 1).slice(wg.number * ROWS, ROWS)
    store_without_waiting()  # all warps met at the end of the last step, after their last product with this tile
    for n in gl.static_range(len(parts)):
        buffer.slice(n * parts[n].shape[1], parts[n].shape[1], dim=1).store(parts[n])
    wg.exchange.end_turn(wg.number)


@jit
def _start_part(wg: Warpgroup, work: Work, step: Step, MASKED: gl.constexpr, FIRST: gl.constexpr) -> gl.tuple:
    """Returns its dot products and dP, both in flight, and its mask's words."""
    size: gl.constexpr = _part(wg.site, wg.tiles, MASKED)
    started = start_words(wg, work, step.at, step.first_query + FIRST, MASKED)
    if FIRST == 0:
        wg.channels.queries.await_filled(step.counts.queries)
    dots = _start_product(wg, work, step.counts.queries, _DOTS, FIRST, size)
    d_weights = _start_product(wg, work, step.counts.queries, _D_WEIGHTS, FIRST, size)
    return dots, d_weights, words_of(wg, started)


@jit
def _take_step(
    wg: Warpgroup, work: Work, progress: Progress, ahead: _Scores, number: gl.tensor, MASKED: gl.constexpr
) -> gl.tuple:
    """With `tiles.looks_ahead`, it is given its own scores, and returns those of the next step beside the progress."""
    site: gl.constexpr = wg.site
    tiles: gl.constexpr = wg.tiles
    part: gl.constexpr = _part(site, tiles, MASKED)
    d_k, d_v, last_place = progress.d_k, progress.d_v, progress.last_place
    count, staged_count = progress.counts
    at, first_query = locate_step(work.item, number, wg.schedule, tiles)
    step = Step(at, first_query, progress.counts)
    if tiles.looks_ahead:
        scores, d_weights = ahead, _start_product(wg, work, count, _D_WEIGHTS, 0, part)
    else:
        dots, d_weights, words = _start_part(wg, work, step, MASKED, 0)
        scores = _Scores(await_matmuls(len(d_v), dots), words)
    weights, d_scores = _gradients(wg, work, step, scores, d_weights, MASKED, 0)
    parts = (d_scores,)
    if part < tiles.step:
        q, d_out = q_and_d_out(wg, count, 0, part)
        weights, d_scores = as_operand(weights, d_v[0]), as_operand(d_scores, d_k[0])
        d_v = start_adding(d_v, weights, d_out)
        d_k = start_adding(d_k, d_scores, q)
        dots, d_weights, words = _start_part(wg, work, step, MASKED, part)
        dots, d_v, d_k, _, _ = await_matmuls(len(d_v), dots, d_v, d_k, weights, d_scores)
        weights, d_scores = _gradients(wg, work, step, _Scores(dots, words), d_weights, MASKED, part)
        parts += (d_scores,)
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        wg.channels.staged.release(staged_count, wg.number)
        staged_count += 1
    q, d_out = q_and_d_out(wg, count, tiles.step - part, part)
    weights, d_scores = as_operand(weights, d_v[0]), as_operand(d_scores, d_k[0])
    carried = load_carried(wg, work, last_place if wg.number == 0 else number) if tiles.d_q_exit == "carry" else None
    d_v = start_adding(d_v, weights, d_out)
    following = _locate(wg, work, number + 1)
    if tiles.computes_d_q:
        _share_d_scores(wg, parts, count)
        d_q = start_d_q(wg, work, count, carried)
        d_k = start_adding(d_k, d_scores, q)
        d_q, d_v, _ = await_matmuls(len(d_k), d_q, d_v, weights)
        if wg.number == 1:  # so that the next K and V are fetched before TMA is busy with the results
            wg.channels.keys.release_slot(work.key_slot, number + 1 == work.item.steps.end)
        latest_place = place_of(wg, step, number)
        place, last_place = last_place if wg.number == 0 else latest_place, latest_place
        give_up_d_q(wg, work, d_q, place)
    else:
        d_k = start_adding(d_k, d_scores, q)
        d_v, _ = await_matmuls(len(d_k), d_v, weights)
    if tiles.looks_ahead:
        started = start_words(wg, work, *following, MASKED)
        next_dots = _start_dots(wg, work, number + 1, count + 1, MASKED)
    d_k, _ = await_matmuls(len(d_k) if tiles.looks_ahead else 0, d_k, d_scores)
    wg.channels.queries.release(count)  # whose fence and barrier serve dQ too
    if tiles.computes_d_q:
        start_adding_d_q(wg, place)
    if tiles.looks_ahead:
        next_words = words_of(wg, started)
        ahead = _Scores(await_matmuls(0, next_dots), next_words)
    return Progress(d_k, d_v, Counts(count + 1, staged_count), last_place), ahead


@jit
def sweep(
    wg: Warpgroup, work: Work, progress: Progress, first: gl.tensor, first_unmasked: gl.tensor, end: gl.tensor
) -> Progress:
    """A lap of an item's steps."""
    site: gl.constexpr = wg.site
    tiles: gl.constexpr = wg.tiles
    scores = _Scores((), ())
    if has_masked_steps(site, tiles):
        if tiles.looks_ahead:
            scores = _first_scores(wg, work, first, progress.counts.queries, True)
        for number in range(first, first_unmasked):
            progress, scores = _take_step(wg, work, progress, scores, number, True)
    if has_unmasked_steps(tiles):
        if has_masked_steps(site, tiles) and _part(site, tiles, True) == _part(site, tiles, False):
            scores = _Scores(scores.dots, ())
        elif tiles.looks_ahead:
            scores = _first_scores(wg, work, first_unmasked, progress.counts.queries, False)
        for number in range(first_unmasked, end):
            progress, scores = _take_step(wg, work, progress, scores, number, False)
    return progress
