"""A computing warpgroup, which owns 64 queries of each work item.

It takes the softmax of one tile while the tensor cores multiply the previous tile's weights by V. Where registers
allow, that pipeline runs on from one item into the next. Its state is (the latest tile's number, packed weights,
weighted sums, row maxima, staged tiles used).
"""

from ..rows import joined
from ..softmax import LOWEST, softmax_step, weights_below
from .gluon import barrier, fence_async_shared, gl, jit, mbarrier, tma, warpgroup_mma_wait
from .matmuls import by_row, disguised, empty_sums, pack, rescaled, start_dots, start_values, unpack, zeros
from .pipeline import ROWS, await_baton, await_filled, collect, lap_of, mailbox, matrices, pass_baton, slot_of
from .scores import any_too_large, release_staged, scores_of, thread_sums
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
def _start_matmuls(
    state: gl.tuple, q_slot: gl.tensor, rings: gl.tuple, tiles: gl.constexpr, W: gl.constexpr
) -> gl.tuple:
    """Returns the next tile's dot products, and what is still in flight: the previous weights and their sums."""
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
    if tiles.overlap_softmax:
        dots, in_flight = warpgroup_mma_wait(len(pending), deps=[pending_dots]), (weights,) + pending
        mbarrier.arrive(k_ring[2].index(slot_of(count + 1, tiles.stages)))
    else:
        done = warpgroup_mma_wait(0, deps=(pending_dots, weights) + pending)
        dots, in_flight = done[0], done[1:]
        mbarrier.arrive(k_ring[2].index(slot_of(count + 1, tiles.stages)))
        mbarrier.arrive(v_ring[2].index(slot_of(count, tiles.stages)))
    return dots, in_flight


@jit
def _exact_step(
    state: gl.tuple,
    work: gl.tuple,
    step: gl.tensor,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Adds the previous tile's values while it takes the softmax of the next. The caller rescales."""
    q_slot, rings, item, given = work
    count, _, _, row_max, used = state
    dots, in_flight = _start_matmuls(state, q_slot, rings, tiles, W)
    scores = scores_of(dots, (step, count + 1, used), rings, item, given, site, tiles, W, MASKED)
    fresh, decay, row_max = softmax_step(scores, row_max, site, MASKED)
    used = release_staged(used, rings, site, tiles, W, MASKED)
    sums = thread_sums(fresh)
    done = (fresh, sums) + in_flight
    if tiles.overlap_softmax:
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the softmax.
        await_filled(rings[2], count, tiles)
        done = warpgroup_mma_wait(0, deps=done)
        mbarrier.arrive(rings[2][2].index(slot_of(count, tiles.stages)))
    return (count + 1, pack(done[0], in_flight[0].dtype), done[3:], row_max, used), done[1], decay


@jit
def _lazy_step(
    state: gl.tuple,
    sums: gl.tensor,
    work: gl.tuple,
    step: gl.tensor,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Keeps the maximum that the rows have, and so neither seeks a new one nor rescales, unless weights grow too large.

    Floating point is as precise above one as below it, so this loses nothing.
    """
    q_slot, rings, item, given = work
    count, _, _, row_max, used = state
    dots, in_flight = _start_matmuls(state, q_slot, rings, tiles, W)
    dtype: gl.constexpr = in_flight[0].dtype
    scores = scores_of(dots, (step, count + 1, used), rings, item, given, site, tiles, W, MASKED)
    fresh = weights_below(scores, row_max, site, MASKED)
    packed, new_sums = pack(fresh, dtype), thread_sums(fresh)
    overflows = any_too_large(new_sums, dtype, W, tiles.warp_vote)
    weighted = in_flight[1:]
    if tiles.overlap_softmax:
        done = warpgroup_mma_wait(0, deps=(packed,) + in_flight)
        mbarrier.arrive(rings[2][2].index(slot_of(count, tiles.stages)))
        # A real copy. Else ptxas would pack into the registers that the matmul was reading, and serialise them all.
        packed, weighted = disguised(done[0], count), done[2:]
    used = release_staged(used, rings, site, tiles, W, MASKED)
    if overflows:
        fresh, decay, row_max = softmax_step(scores, row_max, site, MASKED)
        packed, new_sums = pack(fresh, dtype), thread_sums(fresh)
        weighted, sums = rescaled(weighted, decay), sums * by_row(decay, sums)
    return (count + 1, packed, weighted, row_max, used), sums + new_sums


@jit
def _sweep(
    state: gl.tuple,
    sums: gl.tensor,
    work: gl.tuple,
    steps: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    for step in range(steps[0], steps[1]):
        if tiles.lazy_masked if MASKED else tiles.lazy:
            state, sums = _lazy_step(state, sums, work, step, site, tiles, W, MASKED)
        else:
            state, new_sums, decay = _exact_step(state, work, step, site, tiles, W, MASKED)
            sums = sums * by_row(decay, sums) + new_sums
            state = state[:2] + (rescaled(state[2], decay),) + state[3:]
    return state, sums


@jit
def _lowest(tiles: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, zeros(tiles.keys).type.layout))


@jit
def _first_step(counts: gl.tuple, work: gl.tuple, site: gl.constexpr, tiles: gl.constexpr, W: gl.constexpr) -> gl.tuple:
    """Fills the pipeline. `counts` holds this tile's number and the staged tiles used."""
    count, used = counts
    q_slot, rings, item, given = work
    await_filled(rings[1], count, tiles)
    dots = warpgroup_mma_wait(0, deps=[start_dots(q_slot, rings, disguised(count, count), tiles)])
    mbarrier.arrive(rings[1][2].index(slot_of(count, tiles.stages)))
    scores = scores_of(dots, (count * 0, count, used), rings, item, given, site, tiles, W, tiles.any_masked)
    fresh, _, row_max = softmax_step(scores, _lowest(tiles), site, tiles.any_masked)
    used = release_staged(used, rings, site, tiles, W, tiles.any_masked)
    return (count, pack(fresh, rings[2][0][0].dtype), empty_sums(rings[2]), row_max, used), thread_sums(fresh)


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
        state, sums = _first_step((zero, zero), (q_slot, rings, item, given), site, tiles, W)
    counts = (zero, zero)
    while item[5] > 0:
        if not tiles.overlap_items:
            state, sums = _first_step(counts, (q_slot, rings, item, given), site, tiles, W)
        partial = gl.maximum(item[4], 1)
        if tiles.any_masked:
            state, sums = _sweep(state, sums, (q_slot, rings, item, given), (1, partial), site, tiles, W, True)
        if tiles.any_full:
            state, sums = _sweep(state, sums, (q_slot, rings, item, given), (partial, item[5]), site, tiles, W, False)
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
                state, new_sums, decay = _exact_step(state, (q_slot, rings, item, given), zero, site, tiles, W, tiles.any_masked)
                store_item(state[2], row_max, sums, message, results, captured, site, W)
                state, sums = state[:2] + (empty_sums(v_ring),) + state[3:], new_sums
    if tiles.overlap_items:
        message = mailbox(mail, turn - 1, W)
        store_item(_last_step(state, v_ring, tiles), state[3], sums, message, results, captured, site, W)
    if W == 0:
        await_baton(0)
    tma.store_wait(0)
