"""The steps for heads of up to 128. Each warpgroup holds dK and dV for 64 keys of its own."""

from ...backward.scores import differentiated
from ..gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from ..matmuls import as_operand
from ..pipeline import ROWS, await_filled, slot_of
from .loader import place_of
from .queries import add_queries, await_turn, block_of, end_turn, start_queries
from .scores import owned_operands, start_product, step_operands, tile_of, weights_of, word_of


@jit
def _start_products(work: gl.tuple, stepped: gl.tuple, count: gl.tensor, W: gl.constexpr) -> gl.tuple:
    """The dot products and the weights' gradients."""
    k, v = owned_operands(work, count)
    return start_product(k.slice(W * ROWS, ROWS), stepped[0]), start_product(v.slice(W * ROWS, ROWS), stepped[1])


@jit
def _gradients(
    products: gl.tuple,
    step: gl.tuple,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """The weights of the values and the gradients of the dot products. The second product is still in flight."""
    dots, pending = products
    tile, at = tile_of(dots, step, work, site, tiles, W, FIRST)
    weights, slope = weights_of((tile, at), step, work, site, tiles, W, MASKED, FIRST)
    if site.masked_varies if MASKED else site.unmasked_varies:  # a third tile would not fit the registers
        d_weights = warpgroup_mma_wait(0, deps=[pending])
    else:
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the exponentials.
        await_filled(work[3][1], step[1], tiles)
        d_weights, weights = warpgroup_mma_wait(0, deps=[pending, weights])
    mean = word_of(0, dots, step[1], work, site, tiles, FIRST)
    found = differentiated((weights, slope), d_weights, mean, tile, at, work[6], site, tiles.ragged, MASKED)
    return [gradient.to(work[3][1][0][0].dtype) for gradient in found]


@jit
def _share(parts: gl.tuple, written: gl.tuple, count: gl.tensor, W: gl.constexpr) -> None:
    await_turn(written, count, W)
    buffer = written[4].index(count & 1).slice(W * ROWS, ROWS)
    for n in gl.static_range(len(parts)):
        buffer.slice(n * parts[n].shape[1], parts[n].shape[1], dim=1).store(parts[n])
    end_turn(written, W)


@jit
def sweep(
    state: gl.tuple,
    work: gl.tuple,
    steps: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """A step whose scores would crowd the registers is taken in two parts."""
    totals, count, used, owed = state
    d_k, d_v = totals
    _, item, _, rings, written, grid, _, schedule = work
    part: gl.constexpr = tiles.step if (site.masked_is_light if MASKED else site.unmasked_is_light) else ROWS
    for number in range(steps[0], steps[1]):
        step = (place_of(item, number, schedule, tiles), count, used)
        await_filled(rings[1], count, tiles)
        dots, pending = _start_products(work, step_operands(work, count, tiles, 0, part), count, W)
        dots = warpgroup_mma_wait(1, deps=[dots])
        weights, d_dots = _gradients((dots, pending), step, work, site, tiles, W, MASKED, 0)
        parts = (d_dots,)
        if part < tiles.step:
            q, d_out = step_operands(work, count, tiles, 0, part)
            weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
            pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            dots, pending = _start_products(work, step_operands(work, count, tiles, part, part), count, W)
            dots, d_v, d_k = warpgroup_mma_wait(1, deps=[dots, pending_v, pending_k, weights, operand])[:3]
            weights, d_dots = _gradients((dots, pending), step, work, site, tiles, W, MASKED, part)
            parts += (d_dots,)
        if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
            mbarrier.arrive(rings[3][2].index(slot_of(used, tiles.staged_stages) * 2 + W))
            used += 1
        q, d_out = step_operands(work, count, tiles, tiles.step - part, part)
        weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
        pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        if tiles.adds_queries:
            _share(parts, written, count, W)
            pending_q = start_queries(owned_operands(work, count)[0], written, count, W)
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            d_q, d_v, weights = warpgroup_mma_wait(1, deps=[pending_q, pending_v, weights])
            block = block_of(step[0], grid, tiles, W)
            add_queries(d_q, written, block if W else owed, tiles, W)
            d_k, operand = warpgroup_mma_wait(0, deps=[pending_k, operand])
            owed = block
        else:
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            d_v, d_k, weights, operand = warpgroup_mma_wait(0, deps=[pending_v, pending_k, weights, operand])
        mbarrier.arrive(rings[1][2].index(slot_of(count, tiles.stages)))
        count += 1
    return (d_k, d_v), count, used, owed
