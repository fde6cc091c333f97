"""The loading warp: it claims tiles of keys, posts them to the warpgroups and streams the queries that they meet.

An item is (batch, head, first of its group, first key, split, first step, first unmasked step, end, walk position).
One that ends at -1 says that the work is done.
"""

from ...backward.rows import first_word, vector_word
from ...backward.walk import plan_walk, share_of, step_start
from ..gluon import gl, jit, mbarrier, tma
from ..pipeline import ROWS, await_free, fetch, lap_of, mailbox, post, slot_of

_CLAIM_AHEAD = gl.constexpr(3)  # steps: early enough to hide the latency, late enough to balance the load


@jit
def _item(position: gl.tensor, work: gl.tuple, tiles: gl.constexpr) -> gl.tuple:
    """Head by head, so that programs share queries in the L2 cache, and the first keys first, which most queries see.

    The last heads go together, so that all their long items come before the short ones that level the load.
    """
    grid, order, captured, schedule = work
    _, batches, splits, key_tiles, single_heads, last_heads = order
    split, position = position % splits, position // splits
    first_owner = gl.minimum(position // key_tiles, single_heads)
    within = position - first_owner * key_tiles
    size = gl.where(first_owner == single_heads, last_heads, 1)
    owner, key = first_owner + within % size, within // size * tiles.owned
    at = (owner % batches, owner // batches) if tiles.batch_innermost else (owner // grid[0], owner % grid[0])
    at += (split // tiles.query_splits * tiles.heads,)
    walk = plan_walk(at, key, (captured[1], captured[0]), schedule, tiles)
    return at + (key, split) + share_of(walk, split % tiles.query_splits, tiles) + (walk[2],)


@jit
def place_of(item: gl.tuple, step: gl.tensor, schedule: gl.tuple, tiles: gl.constexpr) -> gl.tuple:
    """A step's batch, head, group and first query."""
    step = step.to(gl.uint32)
    group = item[2] + (step % tiles.heads).to(gl.int32)
    return item[0], item[1], group, step_start((step // tiles.heads).to(gl.int32), item[8], schedule, tiles)


@jit
def _fetch_pair(
    ring: gl.tuple, descriptors: gl.tuple, count: gl.tensor, corner: gl.tuple, MORE_BYTES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Returns the barrier, which waits for more bytes too."""
    slot = slot_of(count, ring[1].shape[0])
    filled = ring[1].index(slot)
    mbarrier.expect(filled, descriptors[0].block_type.nbytes + descriptors[1].block_type.nbytes + MORE_BYTES)
    for n in gl.static_range(2):
        tma.async_copy_global_to_shared(descriptors[n], corner + (0,), filled, ring[0][n].index(slot))
    return filled


@jit
def _fetch_keys(memory: gl.tuple, item: gl.tuple, turn: gl.tensor, tiles: gl.constexpr) -> None:
    descriptors, rings, mail = memory[:3]
    await_free(rings[0], slot_of(turn, tiles.key_stages), lap_of(turn, tiles.key_stages))
    post(mailbox(mail, turn, 0), item)
    _fetch_pair(rings[0], descriptors[1:3], turn, (item[0], item[1], turn * 0, item[3]), 0)


@jit
def _fetch_step(memory: gl.tuple, place: gl.tuple, count: gl.tensor, site: gl.constexpr, tiles: gl.constexpr) -> None:
    descriptors, rings, _, _, grid, _ = memory
    slot = slot_of(count, tiles.stages)
    words: gl.constexpr = vector_word(site, site.query_vector_count)
    first = first_word(place, grid).to(gl.int32) + place[3]
    await_free(rings[1], slot, lap_of(count, tiles.stages))
    filled = _fetch_pair(rings[1], (descriptors[0], descriptors[3]), count, place, 4 * words * tiles.step)
    for n in gl.static_range(words):
        tma.async_copy_global_to_shared(descriptors[4], [first + n * grid[2]], filled, rings[2].index(slot * words + n))


@jit
def _fetch_staged(
    memory: gl.tuple,
    place: gl.tuple,
    key: gl.tensor,
    count: gl.tensor,
    captured: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    descriptor, ring = memory[0][5], memory[1][3]
    per_step: gl.constexpr = 128 // descriptor.dtype.primitive_bitwidth
    matrix = (site.staged_offset(place[:3], captured) // per_step).to(gl.int32)
    for w in gl.static_range(2):
        slot = slot_of(count, tiles.staged_stages) * 2 + w
        await_free(ring, slot, lap_of(count, tiles.staged_stages))
        fetch(ring, (descriptor,), slot, (count * 0, count * 0, matrix), place[3], key + w * ROWS)


@jit
def load(memory: gl.tuple, captured: gl.tuple, schedule: gl.tuple, site: gl.constexpr, tiles: gl.constexpr) -> None:
    _, rings, mail, claimed, grid, order = memory
    position = gl.program_id(0)
    count, turn, staged = 0, 0, 0
    while position < order[0]:
        item = _item(position, (grid, order, captured, schedule), tiles)
        if tiles.key_stages > 1:
            _fetch_keys(memory, item, turn, tiles)
        end = gl.maximum(item[7], item[5] + 1)
        for step in range(item[5], end):
            place = item[:4]
            if step < item[7]:
                place = place_of(item, step, schedule, tiles)
                _fetch_step(memory, place, count, site, tiles)
                count += 1
            if tiles.key_stages == 1:  # noqa: SIM102
                if step == item[5]:  # only now, since this waits for the last item to end
                    _fetch_keys(memory, item, turn, tiles)
            if tiles.staged_stages:  # noqa: SIM102
                if step < (item[7] if site.unmasked_reads_staged else item[6]):
                    _fetch_staged(memory, place, item[3], staged, captured, site, tiles)
                    staged += 1
            if step == gl.maximum(end - _CLAIM_AHEAD, item[5]):
                position = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
        turn += 1
    slot = slot_of(turn, tiles.key_stages)
    await_free(rings[0], slot, lap_of(turn, tiles.key_stages))
    post(mailbox(mail, turn, 0), (0, 0, 0, 0, 0, 0, 0, -1))
    mbarrier.arrive(rings[0][1].index(slot))
