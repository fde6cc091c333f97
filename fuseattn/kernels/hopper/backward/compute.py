"""A computing warpgroup. Its tiles are transposed: their rows are its 64 keys, whose dK and dV stay in registers."""

from ..gluon import gl, jit, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from ..matmuls import as_operand, disguised, zeros
from ..pipeline import ROWS, await_filled, collect, lap_of, mailbox, matrices, slot_of
from ..store import store_tile
from .loader import place_of
from .queries import add_queries, await_turn, share, square_of, start_queries
from .scores import gradients_of, start_products, step_operands


@jit
def _sweep(
    state: gl.tuple,
    work: gl.tuple,
    steps: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """The state is dK, dV, the steps so far, the staged tiles so far, and the square of dQ that is yet to be added.

    A step whose scores would crowd the registers is taken in two parts.
    """
    d_k, d_v, count, used, owed = state
    key_slot, item, _, rings, written, grid, _, schedule = work
    part: gl.constexpr = tiles.step if (site.masked_is_light if MASKED else site.unmasked_is_light) else ROWS
    for step in range(steps[0], steps[1]):
        place = place_of(item, step, schedule, tiles)
        await_filled(rings[1], count, tiles)
        dots, pending = start_products(work, step_operands(rings, count, tiles, 0, part), count, W)
        dots = warpgroup_mma_wait(1, deps=[dots])
        weights, d_dots = gradients_of((dots, pending), (place, count, used), work, site, tiles, W, MASKED, 0)
        parts = (d_dots,)
        if part < tiles.step:
            q, d_out = step_operands(rings, count, tiles, 0, part)
            weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
            pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            dots, pending = start_products(work, step_operands(rings, count, tiles, part, part), count, W)
            dots, d_v, d_k = warpgroup_mma_wait(1, deps=[dots, pending_v, pending_k, weights, operand])[:3]
            weights, d_dots = gradients_of((dots, pending), (place, count, used), work, site, tiles, W, MASKED, part)
            parts += (d_dots,)
        if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
            mbarrier.arrive(rings[3][2].index(slot_of(used, tiles.staged_stages) * 2 + W))
            used += 1
        slot = slot_of(count, tiles.stages)
        q, d_out = step_operands(rings, count, tiles, tiles.step - part, part)
        weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
        pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        if tiles.adds_queries:
            share(parts, written, count, W)
            k = matrices(rings[0][0], disguised(key_slot, count))[0]
            square = square_of(place, grid, tiles, W)
            if tiles.queries_last:
                pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
                pending_q = start_queries(k, written, count, W)
                d_v, d_k, weights, operand = warpgroup_mma_wait(1, deps=[pending_v, pending_k, weights, operand])
                mbarrier.arrive(rings[1][2].index(slot))
                add_queries(warpgroup_mma_wait(0, deps=[pending_q]), written, square if W else owed, W)
            else:
                pending_q = start_queries(k, written, count, W)
                pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
                d_q, d_v, weights = warpgroup_mma_wait(1, deps=[pending_q, pending_v, weights])
                add_queries(d_q, written, square if W else owed, W)
                d_k, operand = warpgroup_mma_wait(0, deps=[pending_k, operand])
                mbarrier.arrive(rings[1][2].index(slot))
            owed = square
        else:
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            d_v, d_k, weights, operand = warpgroup_mma_wait(0, deps=[pending_v, pending_k, weights, operand])
            mbarrier.arrive(rings[1][2].index(slot))
        count += 1
    return d_k, d_v, count, used, owed


@jit
def _store(total: gl.tensor, target: gl.base_value, written: gl.tuple, item: gl.tuple, W: gl.constexpr) -> None:
    buffer = written[2].index(disguised(W, item[3]))._reinterpret(target.dtype, target.block_type.shape, target.layout)
    store_tile(total.to(target.dtype), (target,), buffer, (item[0], item[1], item[4], item[3] + W * ROWS, item[3] * 0))


@jit
def _take_item(key_ring: gl.tuple, mail: gl.shared_memory_descriptor, turn: gl.tensor, tiles: gl.constexpr) -> gl.tuple:
    mbarrier.wait(key_ring[1].index(slot_of(turn, tiles.key_stages)), lap_of(turn, tiles.key_stages))
    return collect(mailbox(mail, turn, 0), 9)


@jit
def _key_vectors(
    item: gl.tuple, captured: gl.tuple, site: gl.constexpr, tiles: gl.constexpr, W: gl.constexpr
) -> gl.tuple:
    vectors = ()
    if site.key_vector_count:
        key = item[3] + W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(ROWS).type.layout))
        vectors = site.key_vectors(item[:3], gl.minimum(key, captured[1] - 1), captured)
    return vectors


@jit
def compute(
    memory: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
) -> None:
    rings, mail, written, grid = memory
    turn = gl.to_tensor(0)
    count, used = turn, turn
    item = _take_item(rings[0], mail, turn, tiles)
    while item[7] >= 0:
        key_slot = slot_of(turn, tiles.key_stages)
        work = (key_slot, item, _key_vectors(item, captured, site, tiles, W), rings, written, grid, captured, schedule)
        state = (zeros(tiles.width), zeros(tiles.width), count, used, gl.to_tensor(-1))
        if tiles.masks or tiles.ragged:
            state = _sweep(state, work, item[5:7], site, tiles, W, True)
        if tiles.scheduled or not tiles.masks:
            state = _sweep(state, work, item[6:8], site, tiles, W, False)
        d_k, d_v, count, used, owed = state
        if tiles.adds_queries and W == 0:
            _store(d_v, written[1], written, item, W)
            await_turn(written, count, W)
            k = matrices(rings[0][0], disguised(key_slot, count))[0]
            d_q = warpgroup_mma_wait(0, deps=[start_queries(k, written, count, W)])
            mbarrier.arrive(rings[0][2].index(key_slot))
            add_queries(d_q, written, owed, W)
        else:
            mbarrier.arrive(rings[0][2].index(key_slot))
            _store(d_v, written[1], written, item, W)
        _store(d_k * site.factor, written[0], written, item, W)
        turn += 1
        item = _take_item(rings[0], mail, turn, tiles)
    tma.store_wait(0)
