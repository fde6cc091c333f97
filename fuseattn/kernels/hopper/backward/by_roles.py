"""The steps for wider heads. Both warpgroups take the same 64 keys: the first holds dV, and the second dK.

The first passes its weights, times their slope, to the second, which turns them into gradients in the same buffer.
"""

from ...backward.scores import differentiated
from ...helpers import select
from ..gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from ..matmuls import as_operand
from ..pipeline import ROWS, await_filled, slot_of
from ..scores import widened
from .loader import place_of
from .queries import add_queries, await_turn, block_of, end_turn, start_queries
from .scores import owned_operands, start_product, step_operands, tile_of, weights_of, word_of


@jit
def _pass_weights(
    dots: gl.tensor, step: gl.tuple, work: gl.tuple, site: gl.constexpr, tiles: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    """Returns the weights of the values."""
    tile, at = tile_of(dots, step, work, site, tiles, 0, 0)
    weights, slope = weights_of((tile, at), step, work, site, tiles, 0, MASKED, 0)
    passed = weights
    if site.masked_varies if MASKED else site.unmasked_varies:
        passed = gl.where(weights == 0, 0.0, weights * slope) if MASKED and tiles.ragged else weights * slope
    if site.drops:
        weights = select(site.kept(tile, at[0], at[1], at[2], work[6]), weights, 0.0)
    buffer = work[4][4].index(step[1] & 1)
    await_turn(work[4], step[1], 0)
    buffer.store(passed.to(buffer.dtype))
    end_turn(work[4], 0)
    return weights.to(buffer.dtype)


@jit
def _pass_gradients(
    d_weights: gl.tensor, step: gl.tuple, work: gl.tuple, site: gl.constexpr, tiles: gl.constexpr
) -> gl.tensor:
    tile, at = tile_of(d_weights, step, work, site, tiles, 1, 0)
    mean = word_of(0, d_weights, step[1], work, site, tiles, 0)
    buffer = work[4][4].index(step[1] & 1)
    await_turn(work[4], step[1], 1)
    weights = widened(buffer.load(d_weights.type.layout)).to(gl.float32)
    d_dots = differentiated((weights, 1.0), d_weights, mean, tile, at, work[6], site, False, False)[1].to(buffer.dtype)
    if tiles.adds_queries:
        buffer.store(d_dots)
    end_turn(work[4], 1)
    return d_dots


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
    totals, count, used, owed = state
    total = totals[0]
    _, item, _, rings, written, grid, _, schedule = work
    for number in range(steps[0], steps[1]):
        step = (place_of(item, number, schedule, tiles), count, used)
        await_filled(rings[1], count, tiles)
        stepped = step_operands(work, count, tiles, 0, ROWS)
        product = warpgroup_mma_wait(0, deps=[start_product(owned_operands(work, count)[W], stepped[W])])
        if W == 0:
            left = as_operand(_pass_weights(product, step, work, site, tiles, MASKED), total)
        else:
            left = as_operand(_pass_gradients(product, step, work, site, tiles), total)
        pending = warpgroup_mma(left, stepped[1 - W], total, is_async=True)
        if tiles.adds_queries:
            pending_q = start_queries(owned_operands(work, count)[0], written, count, W)
        total, left = warpgroup_mma_wait(1 if tiles.adds_queries else 0, deps=[pending, left])
        mbarrier.arrive(rings[1][2].index(slot_of(count, tiles.stages)))
        if tiles.adds_queries:
            block = block_of(step[0], grid, tiles, W)
            add_queries(warpgroup_mma_wait(0, deps=[pending_q]), written, block if W else owed, tiles, W)
            owed = block
        count += 1
    return (total,), count, used, owed
