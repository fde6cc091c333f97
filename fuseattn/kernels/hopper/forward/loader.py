"""The loading warp: it claims work items, posts them to the computing warpgroups and streams their tiles."""

import triton.language as tl

from ...codegen.contract import Head
from ...common.coordinates import KV_LEN, Q_LEN, head_of
from ...common.walk import key_start, plan_walk
from ..primitives.channels import Channel, hand_over, stage_of, staged_corner
from ..primitives.gluon import barrier, gl, jit
from ..primitives.mailboxes import mailbox, post
from ..primitives.matmuls import ROWS
from ..primitives.order import head_and_rank
from .gather import KeyTile, gather, head_of_tile
from .state import Item, Loader, first_unmasked_step, post_item

_CLAIM_AHEAD = gl.constexpr(4)  # steps: early enough to hide the latency, late enough to balance the load


@jit
def _item_at(loader: Loader, position: gl.tensor) -> Item:
    """The last queries rank first, since they tend to see most."""
    tiles: gl.constexpr = loader.tiles
    items, batches, heads, groups = loader.order
    owner, rank = head_and_rank(gl.minimum(position, items - 1), loader.ranking)
    if tiles.batch_innermost:
        at = Head(owner // groups % batches, owner // groups // batches, owner % groups)
    else:
        at = head_of(owner, heads, groups)
    first_part = (loader.ranking.tiles - 1 - rank) * tiles.warpgroups
    at, first = Head(at.batch, at.head, at.group + first_part % tiles.packed), first_part // tiles.packed * ROWS
    last = gl.minimum(((first_part + (tiles.warpgroups - 1)) // tiles.packed + 1) * ROWS, loader.captured[Q_LEN]) - 1
    walk = plan_walk(at, first, last, loader.captured, loader.schedule, loader.site, tiles)
    return Item(at, first, walk, q_slot=None)


@jit
def _part_of(loader: Loader, item: Item, W: gl.constexpr) -> Item:
    """A warpgroup's."""
    packed: gl.constexpr = loader.tiles.packed
    batch, head, group = item.at
    ahead = W if packed == 1 else (group + W) // packed  # tiles of queries
    return Item(
        Head(batch, head, group + (W - ahead * packed)), item.first_query + ahead * ROWS, item.walk, q_slot=None
    )


@jit
def _prefetch(loader: Loader, item: Item, function: gl.constexpr, FEATURES: gl.constexpr) -> None:
    """Warms the caches with what the warpgroups will load for an item's rows, 32 features at a time."""
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    runs: gl.constexpr = (FEATURES + 31) // 32
    for w in gl.static_range(loader.tiles.warpgroups):
        part = _part_of(loader, item, w)
        for first in range(0, ROWS * runs, 32):
            function(part.at, part.first_query + (first + lane) // runs, (first + lane) % runs * 32, loader.captured)


@jit
def _send_item(loader: Loader, item: Item, item_count: gl.tensor) -> None:
    """Gives each warpgroup its part of the item, and its queries unless it computes them."""
    q = loader.channels.q
    for w in gl.static_range(loader.tiles.warpgroups):
        slot, part = q.await_free(item_count, w), _part_of(loader, item, w)
        post_item(mailbox(loader.channels.mailboxes, item_count, w), part)
        if loader.site.q_piece:
            hand_over(q.filled.index(slot))
        else:
            q.fetch(slot, part.at, part.first_query, 0)


@jit
def _send_end(loader: Loader, item_count: gl.tensor) -> None:
    q = loader.channels.q
    for w in gl.static_range(loader.tiles.warpgroups):
        slot = q.await_free(item_count, w)
        post(mailbox(loader.channels.mailboxes, item_count, w), ())
        hand_over(q.filled.index(slot))


@jit
def _send_tile(channel: Channel, count: gl.tensor, tile: KeyTile) -> None:
    channel.fetch(channel.await_free(count), head_of_tile(tile), tile.first_key, 0)


@jit
def _send_key_vectors(loader: Loader, item: Item, first_key: gl.tensor, count: gl.tensor) -> None:
    """What the score computes for each key. The tile of K follows, and its barrier serves for both."""
    tiles: gl.constexpr = loader.tiles
    each: gl.constexpr = max(1, tiles.keys // 32 // gl.num_warps())
    key = first_key + gl.arange(0, tiles.keys, gl.BlockedLayout([each], [32], [gl.num_warps()], [0]))
    key = gl.minimum(key, loader.captured[KV_LEN] - 1) if tiles.needs_bounds_check else key
    vectors = loader.site.key_vectors(item.at, key, loader.captured)
    loader.channels.k.await_free(count)
    for n in gl.static_range(len(vectors)):
        loader.channels.key_vectors[n].index(stage_of(count, tiles.stages + 1)).store(vectors[n])
    barrier()


@jit
def _send_staged(loader: Loader, item: Item, first_key: gl.tensor, count: gl.tensor) -> None:
    staged = loader.channels.staged
    for w in gl.static_range(loader.tiles.warpgroups):
        part = _part_of(loader, item, w)
        corner = staged_corner(staged, part.at, loader.captured, loader.site)
        staged.fetch(staged.await_free(count, w), corner, part.first_query, first_key)


@jit
def load(loader: Loader) -> None:
    site: gl.constexpr = loader.site
    tiles: gl.constexpr = loader.tiles
    k, v = loader.channels.k, loader.channels.v
    position = gl.program_id(0)
    count, item_count, staged_count = 0, 0, 0
    # V trails K by one tile, as its use does, so that waiting for a free slot of V never holds up a K.
    v_tile = KeyTile(count, count, count)
    while position < loader.order.items:
        item = _item_at(loader, position)
        if site.prefetches_queries:
            _prefetch(loader, item, site.prefetch_queries, tiles.key_size)
        if site.prefetches_rows:
            _prefetch(loader, item, site.prefetch_rows, 1)
        for step in range(item.walk.steps):
            k_tile = KeyTile(item.at.batch, item.at.head, key_start(step, item.walk, loader.schedule, tiles))
            masked = step < first_unmasked_step(item)
            if site.vector_count and (site.unmasked_reads_vectors or masked):
                _send_key_vectors(loader, item, k_tile.first_key, count)
            if tiles.loader == "tma":
                _send_tile(k, count, k_tile)
            else:
                gather(loader, count, v_tile, k_tile)
            if tiles.q_stages > 1 and step == 0:
                _send_item(loader, item, item_count)
            if tiles.loader == "tma" and count > 0:
                _send_tile(v, count - 1, v_tile)
            if tiles.q_stages == 1 and step == 0:  # only now, since this waits for the last item's steps
                _send_item(loader, item, item_count)
            if tiles.staged_stages and (site.unmasked_reads_staged or masked):
                _send_staged(loader, item, k_tile.first_key, staged_count)
                staged_count += 1
            if tiles.claim_work and step == gl.maximum(item.walk.steps - _CLAIM_AHEAD, 0):
                tl.extra.cuda.gdc_wait()  # for the kernel that zeroes the counter
                position = gl.num_programs(0) + gl.atomic_add(loader.claimed, 1, sem="relaxed")
            v_tile = k_tile
            if tiles.fp8:  # V is a stack of transposed tiles
                v_tile = KeyTile(k_tile.batch, k_tile.head, k_tile.first_key // tiles.keys * v.buffers[0].shape[-2])
            count += 1
        if site.prefetches_results:
            _prefetch(loader, item, site.prefetch_results, tiles.value_size)
        if not tiles.claim_work:
            position += gl.num_programs(0)
        item_count += 1
    if tiles.loader == "tma":
        _send_tile(v, count - 1, v_tile)
    else:
        gather(loader, count, v_tile, None)
    _send_end(loader, item_count)
