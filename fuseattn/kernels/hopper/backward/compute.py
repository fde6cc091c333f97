"""A computing warpgroup. Its tiles are transposed: their rows are its 64 keys, whose dK and dV stay in registers."""

from ...backward.rows import vector_kind, vector_word
from ...backward.scores import differentiated, recomputed
from ..gluon import gl, jit, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from ..matmuls import as_operand, disguised, zeros
from ..pipeline import ROWS, await_filled, collect, lap_of, mailbox, matrices, slot_of
from ..scores import widened
from ..store import store_tile
from .loader import place_of
from .queries import add_queries, await_turn, share, square_of, start_queries


@jit
def _word(words: gl.tuple, n: gl.constexpr, like: gl.tensor, site: gl.constexpr, tiles: gl.constexpr) -> gl.tensor:
    """`words` is the buffers, the step's slot and the part of the step."""
    parts: gl.constexpr = tiles.step // tiles.part
    buffer = words[0].index((words[1] * vector_word(site, site.query_vector_count) + n) * parts + words[2])
    return buffer.load(gl.SliceLayout(0, like.type.layout))[None, :]


@jit
def _query_vectors(words: gl.tuple, like: gl.tensor, site: gl.constexpr, tiles: gl.constexpr) -> gl.tuple:
    vectors = ()
    for n in gl.static_range(site.query_vector_count):
        low = _word(words, vector_word(site, n), like, site, tiles)
        if vector_kind(site, n) == "l":
            high = _word(words, vector_word(site, n) + 1, like, site, tiles).to(gl.int32, bitcast=True)
            vectors += (high.to(gl.int64) << 32 | low.to(gl.uint32, bitcast=True).to(gl.int64),)
        elif vector_kind(site, n) == "i":
            vectors += (low.to(gl.int32, bitcast=True),)
        else:
            vectors += (low,)
    return vectors


@jit
def _operands(rings: gl.tuple, count: gl.tensor, tiles: gl.constexpr, PART: gl.constexpr) -> gl.tuple:
    """Of Q and of the result's gradient."""
    whole = matrices(rings[1][0], disguised(slot_of(count, tiles.stages), count))
    return [matrix.slice(PART * tiles.part, tiles.part) for matrix in whole]


@jit
def _start_scores(
    work: gl.tuple, count: gl.tensor, tiles: gl.constexpr, W: gl.constexpr, PART: gl.constexpr
) -> gl.tuple:
    k, v = matrices(work[3][0][0], disguised(work[0], count))
    q, d_out = _operands(work[3], count, tiles, PART)
    empty = zeros(tiles.part)
    dots = warpgroup_mma(k.slice(W * ROWS, ROWS), q.permute([1, 0]), empty, use_acc=False, is_async=True)
    return dots, warpgroup_mma(v.slice(W * ROWS, ROWS), d_out.permute([1, 0]), empty, use_acc=False, is_async=True)


@jit
def _gradients_of_scores(
    products: gl.tuple,
    counts: gl.tuple,
    place: gl.tuple,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    PART: gl.constexpr,
) -> gl.tuple:
    """The weights of the values and the gradients of the dot products. The second product is still in flight."""
    dots, pending = products
    count, used = counts
    _, item, key_vectors, rings, _, _, captured, _ = work
    buffers = (rings[2], slot_of(count, tiles.stages), PART)
    tile = (dots, key_vectors, _query_vectors(buffers, dots, site, tiles))
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        slot = slot_of(used, tiles.staged_stages) * 2 + W
        if PART == 0:
            mbarrier.wait(rings[3][1].index(slot), lap_of(used, tiles.staged_stages))
        staged = matrices(rings[3][0], slot)[0].slice(PART * tiles.part, tiles.part)
        tile += (widened(staged.permute([1, 0]).load(dots.type.layout)),)
    query = place[3] + PART * tiles.part + gl.arange(0, tiles.part, gl.SliceLayout(0, dots.type.layout))
    key = item[3] + W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    at = (place[:3], query[None, :], key[:, None])
    words = ((), _word(buffers, 1, dots, site, tiles))
    if site.has_origin:
        words += (_word(buffers, 2, dots, site, tiles),)
    weights = recomputed(tile, words, at, captured, site, tiles.ragged, MASKED)
    if tiles.overlaps and not (site.masked_varies if MASKED else site.unmasked_varies):
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the exponentials.
        await_filled(rings[1], count, tiles)
        d_weights, fresh = warpgroup_mma_wait(0, deps=[pending, weights[0]])
        weights = (fresh, weights[1])
    else:
        d_weights = warpgroup_mma_wait(0, deps=[pending])
    mean = _word(buffers, 0, dots, site, tiles)
    found = differentiated(weights, d_weights, mean, tile, at, captured, site, tiles.ragged, MASKED)
    return [gradient.to(rings[1][0][0].dtype) for gradient in found]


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
    last: gl.constexpr = tiles.step // tiles.part - 1
    for step in range(steps[0], steps[1]):
        place = place_of(item, step, schedule, tiles)
        await_filled(rings[1], count, tiles)
        dots, pending = _start_scores(work, count, tiles, W, 0)
        dots = warpgroup_mma_wait(1, deps=[dots])
        weights, d_dots = _gradients_of_scores((dots, pending), (count, used), place, work, site, tiles, W, MASKED, 0)
        if last:
            q, d_out = _operands(rings, count, tiles, 0)
            weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
            pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
            pending_k = warpgroup_mma(operand, q, d_k, is_async=True)
            dots, pending = _start_scores(work, count, tiles, W, 1)
            earlier = d_dots
            dots, d_v, d_k, weights, operand = warpgroup_mma_wait(
                1, deps=[dots, pending_v, pending_k, weights, operand]
            )
            weights, d_dots = _gradients_of_scores(
                (dots, pending), (count, used), place, work, site, tiles, W, MASKED, 1
            )
        if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
            mbarrier.arrive(rings[3][2].index(slot_of(used, tiles.staged_stages) * 2 + W))
            used += 1
        slot = slot_of(count, tiles.stages)
        q, d_out = _operands(rings, count, tiles, last)
        weights, operand = as_operand(weights, d_v), as_operand(d_dots, d_k)
        pending_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        if tiles.adds_queries:
            share((earlier, d_dots) if last else (d_dots,), written, count, W)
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
        key = item[3] + W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(tiles.part).type.layout))
        vectors = site.key_vectors(item[:3], gl.minimum(key, captured[1] - 1)[:, None], captured)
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
