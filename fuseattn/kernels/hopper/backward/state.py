"""What the warps of the backward kernel share, the work items that pass between them, and a warpgroup's state."""

from typing import Any, NamedTuple

from ...backward.arguments import RowGrid
from ...backward.walk import step_start
from ...codegen.contract import Head
from ...common.signature import ScheduleTable
from ..primitives.channels import Channel, hand_over
from ..primitives.gluon import aggregate, constexpr_function, gl, jit, mbarrier
from ..primitives.mailboxes import collect, post
from ..primitives.matmuls import ROWS
from ..primitives.order_plan import Ranking
from .arguments import Order


@aggregate
class Channels:
    keys: Channel  # a slot holds an item's K and V
    queries: Channel  # a slot holds a step's Q and dO
    row_stats: gl.shared_memory_descriptor  # a vector for each slot of `queries` and word, under that slot's barriers
    staged: Any  # a `Channel` of a bias or mask, with a slot for each warpgroup, or None
    mailboxes: gl.shared_memory_descriptor  # they share the barriers of `keys`


@aggregate
class Loader:
    """What the loading warp holds throughout the kernel."""

    channels: Channels
    row_stats: gl.base_value  # a TMA descriptor
    counters: gl.tensor
    grid: RowGrid
    order: Order
    ranking: Ranking
    captured: gl.tuple
    schedule: ScheduleTable
    site: gl.constexpr
    tiles: gl.constexpr


@aggregate
class Exchange:
    """Two tiles of keys by queries, which the warpgroups share. Step n uses tile n % 2.

    They write in strict turns, so one computes weights while the other has the tensor cores. Warpgroup 0 takes its
    turn in step n after the other's in step n - 1, and warpgroup 1 after the other's in step n.
    """

    buffers: gl.shared_memory_descriptor
    pingpong_barriers: gl.shared_memory_descriptor  # warpgroup w arrives at barrier w when it ends a turn

    @jit
    def await_turn(self, count: gl.tensor, W: gl.constexpr) -> None:
        mbarrier.wait(self.pingpong_barriers.index(1 - W), (count + (W - 1)) & 1)

    @jit
    def end_turn(self, W: gl.constexpr) -> None:
        hand_over(self.pingpong_barriers.index(W))


@aggregate
class Outputs:
    d_k: gl.base_value  # TMA descriptors
    d_v: gl.base_value
    d_q: gl.base_value  # dQ or `dq_accum`, as `tiles.d_q_exit` needs it, or None
    dq_carried: gl.tensor  # a pointer, or None
    buffers: gl.shared_memory_descriptor  # one for each warpgroup, for whatever leaves by TMA


@aggregate
class Warpgroup:
    """What a computing warpgroup holds throughout the kernel."""

    channels: Channels
    outputs: Outputs
    exchange: Any  # an `Exchange`, or None if the warpgroups have nothing to share
    grid: RowGrid
    row_stats: gl.tensor  # a pointer, for the words that have no place in shared memory
    captured: gl.tuple
    schedule: ScheduleTable
    site: gl.constexpr
    tiles: gl.constexpr
    number: gl.constexpr


class Runs(NamedTuple):
    """Where each run of an item's steps begins. Any may be empty. Without a schedule, the last two are."""

    first: gl.tensor  # masked
    first_unmasked: gl.tensor
    masked_again: gl.tensor
    unmasked_again: gl.tensor
    end: gl.tensor


class Item(NamedTuple):
    """A tile of keys, with one split of the queries that see it. Steps that end at -1 say that no work is left."""

    at: Head  # the first of the heads of Q that it takes
    first_key: gl.tensor
    split: gl.tensor
    steps: Runs
    position: gl.tensor  # of its walk
    has_huge_rows: gl.tensor  # anywhere in the call: see `backward/row_stats.py`


class Work(NamedTuple):
    """An item as a warpgroup holds it."""

    item: Item
    box: gl.shared_memory_descriptor  # the mailbox that it came in
    key_slot: gl.tensor
    key_vectors: gl.tuple  # for the warpgroup's own keys


class Counts(NamedTuple):
    """A step's numbers in the channels, counted over all the items of a program."""

    queries: gl.tensor
    staged: gl.tensor  # it falls behind where unmasked steps read no bias or mask


class Step(NamedTuple):
    """A tile of queries."""

    at: Head
    first_query: gl.tensor
    counts: Counts


@aggregate
class Progress:
    """What a warpgroup carries from step to step."""

    d_k: gl.tuple  # an accumulator for each chunk, or None if the other warpgroup holds them
    d_v: gl.tuple
    counts: Counts  # of the next step
    last_place: gl.tensor  # of the previous step's dQ, or -1 before an item's first: see `place_of`


@jit
def post_item(box: gl.shared_memory_descriptor, item: Item) -> None:
    post(box, item.at + (item.first_key, item.split, item.position, item.has_huge_rows) + item.steps)


@jit
def post_end(box: gl.shared_memory_descriptor) -> None:
    item = Item(Head(0, 0, 0), 0, 0, Runs(0, 0, 0, 0, end=-1), 0, 0)
    post_item(box, item)


@jit
def collect_item(box: gl.shared_memory_descriptor) -> Item:
    words = collect(box, 12)
    first_key, split, position, has_huge_rows = words[3:7]
    return Item(Head(*words[:3]), first_key, split, Runs(*words[7:]), position, has_huge_rows)


@jit
def lap_from(first: gl.tensor, steps: Runs) -> gl.tuple:
    """A lap is a run of masked steps and one of unmasked steps. Returns where the second begins, and where it ends."""
    is_second = first >= steps.masked_again
    return (
        gl.where(is_second, steps.unmasked_again, steps.first_unmasked),
        gl.where(is_second, steps.end, steps.masked_again),
    )


@jit
def locate_step(item: Item, number: gl.tensor, schedule: ScheduleTable, tiles: gl.constexpr) -> gl.tuple:
    """Its head and its first query. Each tile of queries is taken for all of the item's heads in a row."""
    number = number.to(gl.uint32)
    at = Head(item.at.batch, item.at.head, item.at.group + (number % tiles.heads).to(gl.int32))
    return at, step_start((number // tiles.heads).to(gl.int32), item.position, schedule, tiles)


@jit
def first_own_key(wg: Warpgroup, item: Item) -> gl.tensor:
    """A warpgroup has 64 keys. Where an item has no more than that, both have the same."""
    return item.first_key + wg.number * (wg.tiles.owned - ROWS)


@constexpr_function
def has_masked_steps(site: Any, tiles: Any) -> bool:
    """Huge rows make every step one."""
    return bool(tiles.masks or tiles.needs_bounds_check or site.unmasked_scale is not None)


@constexpr_function
def has_unmasked_steps(tiles: Any) -> bool:
    return bool(tiles.scheduled or not tiles.masks)
