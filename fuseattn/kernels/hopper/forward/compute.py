"""A computing warpgroup, which owns 64 queries of each work item."""

from ..primitives.gluon import gl, jit, tma
from .items import mailbox_of, store_item, take_item
from .pingpong import end_pingpong, start_pingpong
from .state import Counts, Item, Warpgroup, first_unmasked_step, next_tile
from .steps import Pipeline, first_step, last_step, step_into_item, sweep


@jit
def _later_steps(wg: Warpgroup, item: Item, pipeline: Pipeline) -> Pipeline:
    """All but the item's first."""
    first_unmasked = first_unmasked_step(item)
    if wg.tiles.any_masked:
        pipeline = sweep(wg, item, pipeline, 1, first_unmasked, True)
    if wg.tiles.any_full:
        pipeline = sweep(wg, item, pipeline, first_unmasked, item.walk.steps, False)
    wg.channels.q.release_slot(item.q_slot)
    return pipeline


@jit
def _items_apart(wg: Warpgroup) -> None:
    """Each item fills the pipeline and drains it."""
    item_count = gl.to_tensor(0)
    item = take_item(wg, item_count)
    counts = Counts(item_count, item_count)
    while item.walk.steps > 0:
        pipeline = _later_steps(wg, item, first_step(wg, item, counts))
        box = mailbox_of(wg, item_count)
        store_item(wg, last_step(wg, pipeline), box)
        counts = next_tile(pipeline.counts)
        item_count += 1
        item = take_item(wg, item_count)


@jit
def _items_overlapped(wg: Warpgroup) -> None:
    """The pipeline runs on from one item into the next, which takes more registers."""
    item_count = gl.to_tensor(0)
    item = take_item(wg, item_count)
    pipeline = first_step(wg, item, Counts(item_count, item_count))
    while item.walk.steps > 0:
        pipeline = _later_steps(wg, item, pipeline)
        box = mailbox_of(wg, item_count)
        item_count += 1
        item = take_item(wg, item_count)
        if item.walk.steps > 0:
            finished, pipeline = step_into_item(wg, item, pipeline)
            store_item(wg, finished, box)
    last_box = mailbox_of(wg, item_count - 1)
    store_item(wg, last_step(wg, pipeline), last_box)


@jit
def compute(wg: Warpgroup) -> None:
    start_pingpong(wg)
    if wg.tiles.overlap_items:
        _items_overlapped(wg)
    else:
        _items_apart(wg)
    end_pingpong(wg)
    tma.store_wait(0)
