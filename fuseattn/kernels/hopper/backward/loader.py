"""The loading warp: it claims tiles of keys, posts them to the warpgroups and streams the queries that they meet."""

from ...backward.row_stats import HUGE_ROWS, fetched_words, first_word
from ...backward.schedule import SCHEDULE_TILE
from ...backward.walk import Walk, masked_if_huge, plan_walk
from ...codegen.contract import Head
from ...common.coordinates import KV_LEN, Q_LEN, kv_head
from ..primitives.channels import hand_over, staged_corner
from ..primitives.gluon import gl, jit, tma
from ..primitives.mailboxes import mailbox
from ..primitives.matmuls import ROWS
from .claims import first_position, next_position, place_at
from .state import Item, Loader, Runs, lap_from, locate_step, post_end, post_item

_CLAIM_AHEAD = gl.constexpr(3)  # steps: early enough to hide the latency, late enough to balance the load


@jit
def _runs_of(loader: Loader, walk: Walk, split: gl.tensor) -> Runs:
    """One split's part of a walk. Each tile counts once for every head of Q that the item takes."""
    tiles: gl.constexpr = loader.tiles
    first_full = walk.masked_steps
    if tiles.scheduled:  # a route
        last_word = loader.schedule.pointer + (walk.position + loader.grid.padded_queries // SCHEDULE_TILE)
        first_full = gl.load(last_word) * (SCHEDULE_TILE // tiles.step)
    full_end = first_full + walk.steps - masked_if_huge(walk, loader.counters, loader.site).masked_steps
    if full_end == first_full:  # one lap is enough
        bounds = walk.steps, walk.steps, walk.steps
    elif full_end > walk.steps:  # the full tiles wrap round, so the first run is empty
        bounds = first_full * 0, full_end - walk.steps, first_full
    else:
        bounds = first_full, full_end, walk.steps
    first, end = walk.steps * split // tiles.query_splits, walk.steps * (split + 1) // tiles.query_splits
    bounds = [gl.minimum(gl.maximum(step, first), end) * tiles.heads for step in bounds]
    return Runs(first * tiles.heads, *bounds, end * tiles.heads)


@jit
def _item_at(loader: Loader, position: gl.tensor) -> Item:
    tiles: gl.constexpr = loader.tiles
    owner, key_tile, split = place_at(loader, position)
    first_key, batches = key_tile * tiles.owned, loader.order.batches
    if tiles.batch_innermost:
        batch, head = owner % batches, owner // batches
    else:
        batch, head = owner // loader.grid.heads, owner % loader.grid.heads
    at = Head(batch, head, split // tiles.query_splits * tiles.heads)
    walk = plan_walk(at, first_key, loader.captured[KV_LEN], loader.captured[Q_LEN], loader.schedule, tiles)
    steps = _runs_of(loader, walk, split % tiles.query_splits)
    return Item(at, first_key, split, steps, walk.position, gl.load(loader.counters + HUGE_ROWS))


@jit
def _send_item(loader: Loader, item: Item, item_count: gl.tensor) -> None:
    """With its K and V."""
    slot = loader.channels.keys.await_free(item_count)
    post_item(mailbox(loader.channels.mailboxes, item_count), item)
    loader.channels.keys.fetch(slot, kv_head(item.at), item.first_key, 0)


@jit
def _send_end(loader: Loader, item_count: gl.tensor) -> None:
    slot = loader.channels.keys.await_free(item_count)
    post_end(mailbox(loader.channels.mailboxes, item_count))
    hand_over(loader.channels.keys.filled.index(slot))


@jit
def _send_queries(loader: Loader, at: Head, first_query: gl.tensor, count: gl.tensor) -> None:
    """Q, dO and the `row_stats`."""
    words: gl.constexpr = fetched_words(loader.site)
    queries = loader.channels.queries
    slot = queries.slot(count)
    first = first_word(at, loader.grid).to(gl.int32) + first_query
    queries.await_free(count)
    queries.fetch(slot, at, first_query, 0, MORE_BYTES=4 * words * loader.tiles.step)
    for n in gl.static_range(words):
        corner = [first + n * loader.grid.padded_queries]
        buffer = loader.channels.row_stats.index(slot * words + n)
        tma.async_copy_global_to_shared(loader.row_stats, corner, queries.filled.index(slot), buffer)


@jit
def _send_staged(loader: Loader, at: Head, first_query: gl.tensor, first_key: gl.tensor, count: gl.tensor) -> None:
    staged = loader.channels.staged
    corner = staged_corner(staged, at, loader.captured, loader.site)
    for w in gl.static_range(2):
        staged.fetch(staged.await_free(count, w), corner, first_query, first_key + w * ROWS)


@jit
def load(loader: Loader) -> None:
    tiles: gl.constexpr = loader.tiles
    position = first_position(loader, gl.program_id(0))
    count, item_count, staged_count = 0, 0, 0
    while position < loader.order.items:
        item = _item_at(loader, position)
        steps = item.steps
        if tiles.key_stages > 1:
            _send_item(loader, item, item_count)
        end = gl.maximum(steps.end, steps.first + 1)  # an item of no steps must still be sent, and the next claimed
        for step in range(steps.first, end):
            at, first_query = item.at, item.first_key  # placeholders
            if step < steps.end:
                at, first_query = locate_step(item, step, loader.schedule, tiles)
                _send_queries(loader, at, first_query, count)
                count += 1
            if tiles.key_stages == 1 and step == steps.first:  # only now, since this waits for the last item to end
                _send_item(loader, item, item_count)
            if tiles.staged_stages and step < (
                steps.end if loader.site.unmasked_reads_staged else lap_from(step, steps)[0]
            ):
                _send_staged(loader, at, first_query, item.first_key, staged_count)
                staged_count += 1
            if step == gl.maximum(end - _CLAIM_AHEAD, steps.first):
                position = next_position(loader, position)
        item_count += 1
    _send_end(loader, item_count)
