"""Warp-specialised attention on a persistent grid.

One warp streams Q, K and V by TMA. Each computing warpgroup owns 64 queries, and takes the softmax of one tile while
the tensor cores multiply the previous tile's weights by V. That pipeline runs on from one work item into the next.
"""

from ..softmax import LOWEST, softmax_step, true_max
from ..walk import key_start
from .gluon import fence_async_shared, gl, jit, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .loader import load
from .pipeline import (
    ROWS,
    await_baton,
    buffers,
    channel,
    collect,
    lap_of,
    mailbox,
    mailboxes,
    matrices,
    pass_baton,
    slot_of,
)


@jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@jit
def _by_row(rows: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A vector over the rows, as a column in the layout of `tile`."""
    return gl.convert_layout(rows, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@jit
def _empty_sums(v_ring: gl.tuple) -> gl.tuple:
    return [_zeros(chunk.shape[5]) for chunk in v_ring[0]]


@jit
def _rescaled(weighted: gl.tuple, decay: gl.tensor) -> gl.tuple:
    return [chunk * _by_row(decay, chunk) for chunk in weighted]


@jit
def _pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pairs of 16-bit weights as int32. Carried round a loop as floats, each pair would be taken apart and rejoined."""
    if dtype == gl.float16:
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    else:
        code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(code, "=r,=r,f,f", [weights], gl.int32, True, 2)


@jit
def _unpack(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype.value, True, 2)


@jit
def _as_operand(weights: gl.tensor, accumulator: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, accumulator.type.layout, 2), assert_trivial=True)


@jit
def _take_item(
    q_ring: gl.tuple, mail: gl.shared_memory_descriptor, turn: gl.tensor, tiles: gl.constexpr, W: gl.constexpr
) -> gl.tuple:
    """The item, and its queries: their chunks in registers, or else their slot."""
    slot = slot_of(turn, tiles.q_stages) * tiles.warpgroups + W
    mbarrier.wait(q_ring[1].index(slot), lap_of(turn, tiles.q_stages))
    layout: gl.constexpr = gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tiles.keys, 16]), 2)
    q = [chunk.load(layout) for chunk in matrices(q_ring[0], slot)] if tiles.q_in_registers else slot
    return collect(mailbox(mail, turn, W), 7 if tiles.schedule_keys else 9), q


@jit
def _disguised(number: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The number, by way of a zero that ptxas cannot see.

    ptxas 12.8 shares the WGMMA descriptors of one address between blocks even where the first may be skipped, and the
    second then reads garbage. So no two blocks may be seen to multiply from the same address.
    """
    return number + gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [count], gl.int32, False, 1)


@jit
def _release_queries(q_ring: gl.tuple, turn: gl.tensor, tiles: gl.constexpr, W: gl.constexpr) -> None:
    mbarrier.arrive(q_ring[2].index(slot_of(turn, tiles.q_stages) * tiles.warpgroups + W))


@jit
def _start_dots(queries: gl.base_value, rings: gl.tuple, count: gl.tensor, tiles: gl.constexpr) -> gl.base_value:
    q = queries if tiles.q_in_registers else matrices(rings[0][0], _disguised(queries, count))
    k = matrices(rings[1][0], slot_of(count, tiles.stages))
    dots = warpgroup_mma(q[0], k[0].permute([1, 0]), _zeros(tiles.keys), use_acc=False, is_async=True)
    if len(q) == 2:
        dots = warpgroup_mma(q[1], k[1].permute([1, 0]), dots, is_async=True)
    return dots


@jit
def _await(ring: gl.tuple, count: gl.tensor, tiles: gl.constexpr) -> None:
    mbarrier.wait(ring[1].index(slot_of(count, tiles.stages)), lap_of(count, tiles.stages))


@jit
def _start_values(
    weights: gl.tensor, weighted: gl.tuple, v_ring: gl.tuple, count: gl.tensor, tiles: gl.constexpr
) -> gl.tuple:
    _await(v_ring, count, tiles)
    v = matrices(v_ring[0], slot_of(count, tiles.stages))
    pending = (warpgroup_mma(_as_operand(weights, weighted[0]), v[0], weighted[0], is_async=True),)
    if len(v) == 2:
        pending += (warpgroup_mma(_as_operand(weights, weighted[1]), v[1], weighted[1], is_async=True),)
    return pending


@jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums within each thread. The four threads of a row are added once, after the last tile."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def _softmax(
    dots: gl.tensor,
    row_max: gl.tensor,
    item: gl.tuple,
    step: gl.tensor,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    captured, schedule = given
    query = item[3] + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    key = key_start(step, item[4:], schedule, tiles) + gl.arange(0, tiles.keys, gl.SliceLayout(0, dots.type.layout))
    return softmax_step(dots, row_max, item[:3], query, key, captured, site, tiles, MASKED)


@jit
def _overlapped_step(
    state: gl.tuple,
    q: gl.base_value,
    rings: gl.tuple,
    item: gl.tuple,
    step: gl.tensor,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Adds the previous tile's values while it takes the softmax of the next. The caller rescales."""
    count, packed, weighted, row_max = state
    _, k_ring, v_ring = rings
    weights = _unpack(packed, v_ring[0][0].dtype)
    _await(k_ring, count + 1, tiles)
    if tiles.ping_pong:
        await_baton(W)
    pending_dots = _start_dots(q, rings, count + 1, tiles)
    pending = _start_values(weights, weighted, v_ring, count, tiles)
    if tiles.ping_pong:
        pass_baton((W + 1) % tiles.warpgroups)
    dots = warpgroup_mma_wait(len(pending), deps=[pending_dots])
    mbarrier.arrive(k_ring[2].index(slot_of(count + 1, tiles.stages)))
    fresh, decay, row_max = _softmax(dots, row_max, item, step, given, site, tiles, MASKED)
    sums = _thread_sums(fresh)
    # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the softmax.
    _await(v_ring, count, tiles)
    done = warpgroup_mma_wait(0, deps=(weights, fresh, sums) + pending)
    mbarrier.arrive(v_ring[2].index(slot_of(count, tiles.stages)))
    return (count + 1, _pack(done[1], weights.dtype), done[3:], row_max), done[2], decay


@jit
def _halves(tile: gl.tensor) -> gl.tuple:
    return gl.split(tile.reshape([ROWS, 2, tile.shape[1] // 2]).permute([0, 2, 1]))


@jit
def _store_tile(
    tile: gl.tensor, descriptor: gl.base_value, buffer: gl.shared_memory_descriptor, corner: gl.tuple
) -> None:
    width: gl.constexpr = descriptor.block_type.shape[4]
    if tile.shape[1] > width:
        left, right = _halves(tile)
        _store_tile(left, descriptor, buffer, corner)
        _store_tile(right, descriptor, buffer, corner[:4] + (corner[4] + tile.shape[1] // 2,))
    else:
        tma.store_wait(0)
        buffer.reshape([ROWS, width]).store(tile)
        fence_async_shared()
        tma.async_copy_shared_to_global(descriptor, corner, buffer)


@jit
def _store(
    weighted: gl.tuple,
    row_max: gl.tensor,
    sums: gl.tensor,
    message: gl.shared_memory_descriptor,
    results: gl.tuple,
    captured: gl.tuple,
    site: gl.constexpr,
    W: gl.constexpr,
) -> None:
    item = collect(message, 4)  # read again, to spare the registers meanwhile
    at, first = item[:3], item[3]
    descriptors, staging, row_out = results
    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout)
    row_max = true_max(row_max, row_sum)
    query = first + gl.arange(0, ROWS, row_max.type.layout)
    for n in gl.static_range(len(weighted)):
        chunk = weighted[n]
        column = gl.to_tensor(n * weighted[0].shape[1])
        feature = column + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
        result = site.output(
            chunk,
            _by_row(row_max, chunk),
            _by_row(row_sum, chunk),
            at,
            _by_row(query, chunk),
            feature[None, :],
            captured,
        )
        _store_tile(result.to(descriptors[n].dtype), descriptors[n], staging[n].index(W), at + (first, column))
    if site.has_row_outputs:
        rows = site.row_outputs(row_max, row_sum, at, query, captured)
        pointer = row_out[0] + (at[0].to(gl.int64) * row_out[1] + at[1].to(gl.int64) * row_out[2])
        pointer += at[2].to(gl.int64) * row_out[3] + query * row_out[4]
        for n in gl.static_range(len(rows)):
            gl.store(pointer + gl.cast(row_out[5], gl.int64) * n, rows[n], query < captured[0])


@jit
def _compute(
    memory: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
) -> None:
    rings, mail, results = memory
    q_ring, k_ring, v_ring = rings
    given = (captured, schedule)
    if tiles.ping_pong and tiles.warpgroups - 1 == W:
        pass_baton(0)
    zero = gl.to_tensor(0)
    lowest = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, _zeros(tiles.keys).type.layout))
    item, q = _take_item(q_ring, mail, zero, tiles, W)
    _await(k_ring, zero, tiles)
    dots = warpgroup_mma_wait(0, deps=[_start_dots(q, rings, zero, tiles)])
    mbarrier.arrive(k_ring[2].index(0))
    fresh, decay, row_max = _softmax(dots, lowest, item, zero, given, site, tiles, tiles.any_masked)
    sums = _thread_sums(fresh)
    state = (zero, _pack(fresh, v_ring[0][0].dtype), _empty_sums(v_ring), row_max)
    turn = zero
    while item[5] > 0:
        if tiles.q_in_registers:
            _release_queries(q_ring, turn, tiles, W)
        partial = gl.maximum(item[4], 1)
        for unmasked in gl.static_range(0 if tiles.any_masked else 1, 2):
            for step in range(partial if unmasked else 1, item[5] if unmasked else partial):
                state, new_sums, decay = _overlapped_step(
                    state, q, rings, item, step, given, site, tiles, W, not unmasked
                )
                sums = sums * _by_row(decay, sums) + new_sums
                state = (state[0], state[1], _rescaled(state[2], decay), state[3])
        if not tiles.q_in_registers:
            _release_queries(q_ring, turn, tiles, W)
        turn += 1
        following, q = _take_item(q_ring, mail, turn, tiles, W)
        if following[5] > 0:
            row_max = state[3]
            state, new_sums, decay = _overlapped_step(
                state[:3] + (lowest,), q, rings, following, zero, given, site, tiles, W, tiles.any_masked
            )
            _store(state[2], row_max, sums, mailbox(mail, turn - 1, W), results, captured, site, W)
            sums = new_sums
        else:
            weights = _unpack(state[1], v_ring[0][0].dtype)
            pending = _start_values(weights, state[2], v_ring, _disguised(state[0], state[0]), tiles)
            done = warpgroup_mma_wait(0, deps=(weights,) + pending)
            _store(done[1:], state[3], sums, mailbox(mail, turn - 1, W), results, captured, site, W)
        state = (state[0], state[1], _empty_sums(v_ring), state[3])
        item = following
    if tiles.ping_pong and W == 0:
        await_baton(0)
    tma.store_wait(0)


@jit
def _present(first: gl.base_value, rest: gl.base_value) -> gl.tuple:
    return (first,) if rest is None else (first, rest)


@jit
def fuseattn_hopper_prefill(
    q_first: gl.base_value,
    q_rest: gl.base_value,
    k_first: gl.base_value,
    k_rest: gl.base_value,
    v_first: gl.base_value,
    v_rest: gl.base_value,
    out_first: gl.base_value,
    out_rest: gl.base_value,
    row_out: gl.tuple,
    claimed: gl.tensor,
    order: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """Triton's launcher takes no tuple of descriptors, so each chunk is an argument, and a missing one is None."""
    q, k = _present(q_first, q_rest), _present(k_first, k_rest)
    v, out = _present(v_first, v_rest), _present(out_first, out_rest)
    groups: gl.constexpr = tiles.warpgroups
    q_ring = channel(q, tiles.q_stages * groups, 1)
    rings = (q_ring, channel(k, tiles.stages, groups), channel(v, tiles.stages, groups))
    mail = mailboxes(groups)
    computing = (rings, mail, (out, buffers(out, groups), row_out))
    loading = ((q, k, v), rings, mail, claimed, order)
    fence_async_shared()
    if groups == 2:
        gl.warp_specialize(
            [
                (_compute, (computing, captured, schedule, site, tiles, 0)),
                (_compute, (computing, captured, schedule, site, tiles, 1)),
                (load, (loading, captured, schedule, site, tiles)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (computing, captured, schedule, site, tiles, 0)),
                (_compute, (computing, captured, schedule, site, tiles, 1)),
                (_compute, (computing, captured, schedule, site, tiles, 2)),
                (load, (loading, captured, schedule, site, tiles)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
