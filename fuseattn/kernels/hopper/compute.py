"""A computing warpgroup, which owns 64 queries of each work item.

It takes the softmax of one tile while the tensor cores multiply the previous tile's weights by V. Where registers
allow, that pipeline runs on from one item into the next. Its state is (the latest tile's number, packed weights,
weighted sums, row maxima, staged tiles used).
"""

from ..rows import joined
from ..softmax import LOWEST, softmax_step
from ..walk import key_start
from .gluon import barrier, fence_async_shared, gl, jit, mbarrier, tma, warpgroup_mma_wait
from .matmuls import by_row, disguised, empty_sums, pack, rescaled, start_dots, start_values, unpack, widened, zeros
from .pipeline import ROWS, await_baton, await_filled, collect, lap_of, mailbox, matrices, pass_baton, slot_of
from .store import store_item


@jit
def _compute_queries(chunks: gl.tuple, item: gl.tuple, captured: gl.tuple, site: gl.constexpr) -> None:
    threads: gl.constexpr = site.q_piece // 8
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // threads, threads], [4, 1], [1, 0])
    query = item[3] + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    pieces = site.q(item[:3], query[:, None], gl.arange(0, site.q_piece, gl.SliceLayout(0, layout))[None, :], captured)
    like = gl.zeros([ROWS, site.q_piece], chunks[0].dtype, layout)
    for n in gl.static_range(len(chunks)):
        chunks[n].store(joined(pieces, like, n * chunks[0].shape[1], chunks[n].shape[1]))
    fence_async_shared()
    barrier()


@jit
def _take_item(
    q_ring: gl.tuple,
    mail: gl.shared_memory_descriptor,
    turn: gl.tensor,
    captured: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """The item, and the slot that holds its queries."""
    slot = slot_of(turn, tiles.q_stages) * tiles.warpgroups + W
    mbarrier.wait(q_ring[1].index(slot), lap_of(turn, tiles.q_stages))
    item = collect(mailbox(mail, turn, W), 7 if tiles.schedule_keys else 9)
    if site.q_piece:
        _compute_queries(matrices(q_ring[0], slot), item, captured, site)
    return item, slot


@jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums within each thread. The four threads of a row are added once, after the last tile."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def _softmax(
    dots: gl.tensor,
    count: gl.tensor,
    carried: gl.tuple,
    rings: gl.tuple,
    item: gl.tuple,
    step: gl.tensor,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    STALE: gl.constexpr = False,
) -> gl.tuple:
    """Returns the weights, the decay of earlier sums, and `carried` anew: the row maxima and the staged tiles used."""
    row_max, used = carried
    captured, schedule = given
    query = item[3] + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    key = key_start(step, item[4:], schedule, tiles) + gl.arange(0, tiles.keys, gl.SliceLayout(0, dots.type.layout))
    stages: gl.constexpr = tiles.staged_stages if MASKED or site.unmasked_reads_staged else 0
    tile = (dots, ())
    if MASKED or site.unmasked_reads_vectors:
        place = slot_of(count, tiles.stages + 1)
        tile = (dots, [vector.index(place).load(key.type.layout)[None, :] for vector in rings[3]])
    if stages:
        slot = slot_of(used, stages) * tiles.warpgroups + W
        mbarrier.wait(rings[4][1].index(slot), lap_of(used, stages))
        tile += (widened(matrices(rings[4][0], slot)[0].load(dots.type.layout)),)
    weights, decay, row_max = softmax_step(
        tile, row_max, item[:3], query, key, captured, site, tiles, MASKED, STALE, tiles.poly
    )
    if stages:
        mbarrier.arrive(rings[4][2].index(slot))
        used += 1
    return weights, decay, (row_max, used)


@jit
def _overlapped_step(
    state: gl.tuple,
    q_slot: gl.tensor,
    rings: gl.tuple,
    item: gl.tuple,
    step: gl.tensor,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    STALE: gl.constexpr = False,
) -> gl.tuple:
    """Adds the previous tile's values while it takes the softmax of the next. The caller rescales."""
    count, packed, weighted = state[:3]
    k_ring, v_ring = rings[1:3]
    weights = unpack(packed, v_ring[0][0].dtype)
    await_filled(k_ring, count + 1, tiles)
    if tiles.baton:
        await_baton(W)
    pending_dots = start_dots(q_slot, rings, count + 1, tiles)
    pending = start_values(weights, weighted, v_ring, count, tiles)
    if tiles.baton:
        pass_baton((W + 1) % tiles.warpgroups)
    dots = warpgroup_mma_wait(len(pending), deps=[pending_dots])
    mbarrier.arrive(k_ring[2].index(slot_of(count + 1, tiles.stages)))
    fresh, decay, carried = _softmax(
        dots, count + 1, state[3:], rings, item, step, given, site, tiles, W, MASKED, STALE
    )
    sums = _thread_sums(fresh)
    if STALE and tiles.nosum:
        sums = gl.zeros_like(sums)
    # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the softmax.
    await_filled(v_ring, count, tiles)
    done = warpgroup_mma_wait(0, deps=(weights, fresh, sums) + pending)
    mbarrier.arrive(v_ring[2].index(slot_of(count, tiles.stages)))
    return (count + 1, pack(done[1], weights.dtype), done[3:]) + carried, done[2], decay


@jit
def _lowest(tiles: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, zeros(tiles.keys).type.layout))


@jit
def _first_step(
    counts: gl.tuple,
    q_slot: gl.tensor,
    rings: gl.tuple,
    item: gl.tuple,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
) -> gl.tuple:
    """Fills the pipeline. `counts` holds this tile's number and the staged tiles used."""
    count, used = counts
    await_filled(rings[1], count, tiles)
    dots = warpgroup_mma_wait(0, deps=[start_dots(q_slot, rings, disguised(count, count), tiles)])
    mbarrier.arrive(rings[1][2].index(slot_of(count, tiles.stages)))
    fresh, _, carried = _softmax(
        dots, count, (_lowest(tiles), used), rings, item, count * 0, given, site, tiles, W, tiles.any_masked
    )
    return (count, pack(fresh, rings[2][0][0].dtype), empty_sums(rings[2])) + carried, _thread_sums(fresh)


@jit
def _last_step(state: gl.tuple, v_ring: gl.tuple, tiles: gl.constexpr) -> gl.tuple:
    """Drains the pipeline, and returns the weighted sums."""
    weights = unpack(state[1], v_ring[0][0].dtype)
    pending = start_values(weights, state[2], v_ring, disguised(state[0], state[0]), tiles)
    done = warpgroup_mma_wait(0, deps=(weights,) + pending)
    mbarrier.arrive(v_ring[2].index(slot_of(state[0], tiles.stages)))
    return done[1:]


@jit
def compute(
    memory: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
) -> None:
    rings, mail, results = memory
    q_ring, _, v_ring = rings[:3]
    given = (captured, schedule)
    if tiles.warpgroups - 1 == W:
        pass_baton(0)
    zero = gl.to_tensor(0)
    turn = zero
    item, q_slot = _take_item(q_ring, mail, turn, captured, site, tiles, W)
    if tiles.overlap_items:
        state, sums = _first_step((zero, zero), q_slot, rings, item, given, site, tiles, W)
    counts = (zero, zero)
    while item[5] > 0:
        if not tiles.overlap_items:
            state, sums = _first_step(counts, q_slot, rings, item, given, site, tiles, W)
        partial = gl.maximum(item[4], 1)
        for unmasked in gl.static_range(0 if tiles.any_masked else 1, 2):
            for step in range(partial if unmasked else 1, item[5] if unmasked else partial):
                state, new_sums, decay = _overlapped_step(
                    state,
                    q_slot,
                    rings,
                    item,
                    step,
                    given,
                    site,
                    tiles,
                    W,
                    not unmasked,
                    tiles.stale and (unmasked or tiles.stale == 2),
                )
                if tiles.stale and (unmasked or tiles.stale == 2):
                    if not tiles.nosum:
                        sums += new_sums
                else:
                    sums = sums * by_row(decay, sums) + new_sums
                    if not tiles.norescale:
                        state = state[:2] + (rescaled(state[2], decay),) + state[3:]
        mbarrier.arrive(q_ring[2].index(q_slot))
        row_max, message = state[3], mailbox(mail, turn, W)
        if not tiles.overlap_items:
            store_item(_last_step(state, v_ring, tiles), row_max, sums, message, results, captured, site, W)
            counts = (state[0] + 1, state[4])
        turn += 1
        item, q_slot = _take_item(q_ring, mail, turn, captured, site, tiles, W)
        if tiles.overlap_items:  # noqa: SIM102
            if item[5] > 0:
                state = state[:3] + (_lowest(tiles), state[4])
                state, new_sums, decay = _overlapped_step(
                    state, q_slot, rings, item, zero, given, site, tiles, W, tiles.any_masked
                )
                store_item(state[2], row_max, sums, message, results, captured, site, W)
                state, sums = state[:2] + (empty_sums(v_ring),) + state[3:], new_sums
    if tiles.overlap_items:
        message = mailbox(mail, turn - 1, W)
        store_item(_last_step(state, v_ring, tiles), state[3], sums, message, results, captured, site, W)
    if W == 0:
        await_baton(0)
    tma.store_wait(0)
