"""The loading warp: it claims tiles of keys, posts them to the warpgroups and streams the queries that they meet."""

from ...backward.row_stats import CLAIMED_ITEMS, HUGE_ROWS, fetched_words, first_word
from ...backward.walk import masked_if_huge, plan_walk, steps_of
from ...codegen.contract import Head
from ...common.coordinates import KV_LEN, Q_LEN, kv_head
from ..primitives.channels import hand_over, staged_corner
from ..primitives.gluon import gl, jit, tma
from ..primitives.mailboxes import mailbox
from ..primitives.matmuls import ROWS
from ..primitives.order import head_and_rank
from .state import Item, Loader, locate_step, post_end, post_item

_CLAIM_AHEAD = gl.constexpr(3)  # steps: early enough to hide the latency, late enough to balance the load


@jit
def _item_at(loader: Loader, position: gl.tensor) -> Item:
    """The first keys rank first, since most queries see them."""
    tiles: gl.constexpr = loader.tiles
    batches, splits, key_tiles = loader.order.batches, loader.order.splits, loader.ranking.tiles
    if tiles.d_q_exit == "carry":  # a split's tiles of keys are consecutive
        split, position = (
            position // key_tiles % splits,
            position // key_tiles // splits * key_tiles + position % key_tiles,
        )
    else:
        split, position = position % splits, position // splits
    owner, rank = head_and_rank(position, loader.ranking)
    first_key = rank * tiles.owned
    if tiles.batch_innermost:
        batch, head = owner % batches, owner // batches
    else:
        batch, head = owner // loader.grid.heads, owner % loader.grid.heads
    at = Head(batch, head, split // tiles.query_splits * tiles.heads)
    walk = plan_walk(at, first_key, loader.captured[KV_LEN], loader.captured[Q_LEN], loader.schedule, tiles)
    steps = steps_of(masked_if_huge(walk, loader.counters, loader.site), split % tiles.query_splits, tiles)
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
def _next_position(loader: Loader, position: gl.tensor) -> gl.tensor:
    """A program that carries dQ takes whole heads, which are equal work. Any other claims the next item."""
    if loader.tiles.d_q_exit == "carry":
        key_tiles = loader.ranking.tiles
        position += 1 + gl.where((position + 1) % key_tiles == 0, (gl.num_programs(0) - 1) * key_tiles, 0)
    else:
        position = gl.num_programs(0) + gl.atomic_add(loader.counters + CLAIMED_ITEMS, 1, sem="relaxed")
    return position


@jit
def load(loader: Loader) -> None:
    tiles: gl.constexpr = loader.tiles
    position = gl.program_id(0) * (loader.ranking.tiles if tiles.d_q_exit == "carry" else 1)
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
                steps.end if loader.site.unmasked_reads_staged else steps.first_unmasked
            ):
                _send_staged(loader, at, first_query, item.first_key, staged_count)
                staged_count += 1
            if step == gl.maximum(end - _CLAIM_AHEAD, steps.first):
                position = _next_position(loader, position)
        item_count += 1
    _send_end(loader, item_count)
