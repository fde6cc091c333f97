"""What the warps of the prefill kernel share, and the work items that pass between them."""

from typing import Any, NamedTuple

from ...codegen.contract import Head
from ...common.signature import Operand, ScheduleTable
from ...common.walk import ListedWalk, RangeWalk
from ..primitives.channels import Channel
from ..primitives.gluon import aggregate, gl, jit
from ..primitives.mailboxes import collect, post
from ..primitives.order_plan import Ranking
from .arguments import Order


@aggregate
class Channels:
    q: Channel  # with a slot for each warpgroup
    k: Channel
    v: Channel
    # The buffers of `site.key_vectors`. They share K's barriers, with one more stage, being read after K is released.
    key_vectors: gl.tuple
    staged: Any  # a `Channel` of a bias or mask, with a slot for each warpgroup, or None
    mailboxes: gl.shared_memory_descriptor  # they share Q's barriers


@aggregate
class Loader:
    """What the loading warps hold throughout the kernel."""

    channels: Channels
    claimed: gl.tensor  # points to the number of items claimed so far, if `tiles.claim_work`
    order: Order
    ranking: Ranking
    captured: gl.tuple
    schedule: ScheduleTable
    site: gl.constexpr
    tiles: gl.constexpr


@aggregate
class Outputs:
    targets: gl.tuple  # for each chunk of the result, the descriptors of `out` and of any copy
    buffers: gl.tuple  # for each chunk, with a slot for each warpgroup
    row_out: Operand


@aggregate
class Warpgroup:
    """What a computing warpgroup holds throughout the kernel."""

    channels: Channels
    outputs: Outputs
    fp8: Any  # a `Scaling` of `fp8/scales.py`, or None
    captured: gl.tuple
    schedule: ScheduleTable
    site: gl.constexpr
    tiles: gl.constexpr
    number: gl.tensor  # not a constant, since the warpgroups share their code


@aggregate
class Item:
    """A tile of queries, or a warpgroup's 64 of them. A walk of no steps says that no work is left."""

    at: Head
    first_query: gl.tensor
    walk: Any  # a `ListedWalk` or a `RangeWalk`
    q_slot: gl.tensor  # where a warpgroup's queries lie in their channel, or None in the loader


class Counts(NamedTuple):
    """A tile's numbers in the channels, counted over all the items of a program."""

    kv: gl.tensor
    staged: gl.tensor  # it falls behind where unmasked tiles read no bias or mask


@jit
def next_tile(counts: Counts) -> Counts:
    return Counts(counts.kv + 1, counts.staged)


@jit
def post_item(box: gl.shared_memory_descriptor, item: Item) -> None:
    post(box, item.at + (item.first_query,) + item.walk)


@jit
def collect_item(box: gl.shared_memory_descriptor, q_slot: gl.tensor, tiles: gl.constexpr) -> Item:
    if tiles.schedule_keys:
        batch, head, group, first_query, masked_steps, steps, listing = collect(box, 7)
        walk = ListedWalk(masked_steps, steps, listing)
    else:
        batch, head, group, first_query, masked_steps, steps, end, full_start, full_end = collect(box, 9)
        walk = RangeWalk(masked_steps, steps, end, full_start, full_end)
    return Item(Head(batch, head, group), first_query, walk, q_slot)


@jit
def collect_place(box: gl.shared_memory_descriptor) -> gl.tuple:
    """An item's head and first query."""
    batch, head, group, first_query = collect(box, 4)
    return Head(batch, head, group), first_query


@jit
def first_unmasked_step(item: Item) -> gl.tensor:
    """Where there is any mask, step zero applies it, so that one piece of code starts every item."""
    return gl.maximum(item.walk.masked_steps, 1)
