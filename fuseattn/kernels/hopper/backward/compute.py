"""A computing warpgroup. It sums the gradients of an item's keys or values in registers, and then stores them."""

from ..gluon import gl, jit, mbarrier, tma, warpgroup_mma_wait
from ..matmuls import disguised, zeros
from ..pipeline import ROWS, collect, lap_of, mailbox, slot_of
from ..store import store_tile
from . import by_keys, by_roles
from .queries import add_queries, await_turn, start_queries
from .scores import first_key, owned_operands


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
        key = first_key(item, tiles, W) + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(ROWS).type.layout))
        vectors = site.key_vectors(item[:3], gl.minimum(key, captured[1] - 1), captured)
    return vectors


@jit
def _sweep_item(counts: gl.tuple, work: gl.tuple, site: gl.constexpr, tiles: gl.constexpr, W: gl.constexpr) -> gl.tuple:
    """Returns the totals, the steps and the staged tiles so far, and the block of dQ that is yet to be added."""
    item = work[1]
    sweep: gl.constexpr = by_keys.sweep if tiles.owned > ROWS else by_roles.sweep
    if tiles.owned > ROWS:
        totals = (zeros(tiles.key_width), zeros(tiles.value_width))
    else:
        totals = (zeros(tiles.key_width if W else tiles.value_width),)
    state = (totals,) + counts + (gl.to_tensor(-1),)
    if tiles.owned == ROWS and W == 1:  # which sees no mask
        state = sweep(state, work, (item[5], item[7]), site, tiles, W, False)
    else:
        if tiles.masks or tiles.ragged:
            state = sweep(state, work, item[5:7], site, tiles, W, True)
        if tiles.scheduled or not tiles.masks:
            state = sweep(state, work, item[6:8], site, tiles, W, False)
    return state


@jit
def _store(total: gl.tensor, target: gl.base_value, work: gl.tuple, tiles: gl.constexpr, W: gl.constexpr) -> None:
    item = work[1]
    buffer = work[4][2].index(disguised(W, item[3]))._reinterpret(target.dtype, target.block_type.shape, target.layout)
    corner = (item[0], item[1], item[4], first_key(item, tiles, W), item[3] * 0)
    store_tile(total.to(target.dtype), (target,), buffer, corner)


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
        totals, count, used, owed = _sweep_item((count, used), work, site, tiles, W)
        if tiles.adds_queries and W == 0:
            _store(totals[-1], written[1], work, tiles, W)  # while the other warpgroup catches up
            await_turn(written, count, W)
            d_q = warpgroup_mma_wait(0, deps=[start_queries(owned_operands(work, count)[0], written, count, W)])
            mbarrier.arrive(rings[0][2].index(key_slot))
            add_queries(d_q, written, owed, tiles, W)
        else:
            mbarrier.arrive(rings[0][2].index(key_slot))
            if len(totals) == 2 or W == 0:
                _store(totals[-1], written[1], work, tiles, W)
        if len(totals) == 2 or W == 1:
            _store(totals[0] * site.factor, written[0], work, tiles, W)
        turn += 1
        item = _take_item(rings[0], mail, turn, tiles)
    tma.store_wait(0)
