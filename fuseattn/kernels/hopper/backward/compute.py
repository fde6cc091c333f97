"""A computing warpgroup. It sums the gradients of an item's keys or values in registers, and then stores them."""

from ...codegen.contract import Head
from ...common.coordinates import KV_LEN
from ..primitives.gluon import await_matmuls, gl, jit, tma
from ..primitives.mailboxes import mailbox
from ..primitives.matmuls import ROWS, zeros
from . import split_dk_dv, split_keys
from .d_q import load_carried, send_d_q, start_d_q
from .results import joined, send_result
from .state import Counts, Item, Progress, Warpgroup, Work, collect_item, first_own_key, lap_from


@jit
def _take_item(wg: Warpgroup, item_count: gl.tensor) -> Item:
    wg.channels.keys.await_filled(item_count)
    return collect_item(mailbox(wg.channels.mailboxes, item_count))


@jit
def _key_vectors(wg: Warpgroup, item: Item) -> gl.tuple:
    vectors = ()
    if wg.site.key_vector_count:
        key = first_own_key(wg, item) + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(ROWS).type.layout))
        vectors = wg.site.key_vectors(item.at, gl.minimum(key, wg.captured[KV_LEN] - 1), wg.captured)
    return vectors


@jit
def _sweep(
    wg: Warpgroup, work: Work, progress: Progress, first: gl.tensor, first_unmasked: gl.tensor, end: gl.tensor
) -> Progress:
    sweep: gl.constexpr = split_keys.sweep if wg.tiles.owned > ROWS else split_dk_dv.sweep
    return sweep(wg, work, progress, first, first_unmasked, end)


@jit
def _sweep_item(wg: Warpgroup, work: Work, counts: Counts) -> Progress:
    tiles: gl.constexpr = wg.tiles
    holds_both: gl.constexpr = tiles.owned > ROWS
    k, v = wg.channels.keys.both_tiles(work.key_slot)
    d_k = [zeros(chunk.shape[1]) for chunk in k] if holds_both or wg.number == 1 else None
    d_v = [zeros(chunk.shape[1]) for chunk in v] if holds_both or wg.number == 0 else None
    progress = Progress(d_k, d_v, counts, last_place=gl.to_tensor(-1))
    first, end = work.item.steps.first, work.item.steps.end
    if tiles.scheduled and (holds_both or wg.number == 0):
        while first < end:
            first_unmasked, lap_end = lap_from(first, collect_item(work.box).steps)  # read again, to spare registers
            progress = _sweep(wg, work, progress, first, first_unmasked, lap_end)
            first = lap_end
    else:
        progress = _sweep(wg, work, progress, first, work.item.steps.first_unmasked, end)
    return progress


@jit
def _store(wg: Warpgroup, item: Item, total: gl.tensor, target: gl.base_value) -> None:
    """The target's group axis runs over the splits."""
    at = Head(item.at.batch, item.at.head, item.split)
    send_result(wg, total, target, at, first_own_key(wg, item), gl.to_tensor(0))


@jit
def _finish_item(wg: Warpgroup, work: Work, progress: Progress) -> None:
    d_v = None if progress.d_v is None else joined(progress.d_v, wg.tiles.value_width)
    if wg.tiles.computes_d_q and wg.number == 0:  # one product is left: see `d_q.py`
        carried = load_carried(wg, work, progress.last_place) if wg.tiles.d_q_exit == "carry" else None
        wg.exchange.await_turn(progress.counts.queries, 0)
        d_q = await_matmuls(0, start_d_q(wg, work, progress.counts.queries, carried))
        wg.channels.keys.release_slot(work.key_slot)
        send_d_q(wg, work, d_q, progress.last_place)
    elif wg.tiles.owned == ROWS or not wg.tiles.computes_d_q or work.item.steps.first == work.item.steps.end:
        wg.channels.keys.release_slot(work.key_slot)  # or else its last step has done so
    if d_v is not None:
        _store(wg, work.item, d_v, wg.outputs.d_v)
    if progress.d_k is not None:
        _store(wg, work.item, joined(progress.d_k, wg.tiles.key_width) * wg.site.factor, wg.outputs.d_k)


@jit
def compute(wg: Warpgroup) -> None:
    item_count = gl.to_tensor(0)
    counts = Counts(item_count, item_count)
    item = _take_item(wg, item_count)
    while item.steps.end >= 0:
        box = mailbox(wg.channels.mailboxes, item_count)
        work = Work(item, box, wg.channels.keys.slot(item_count), _key_vectors(wg, item))
        progress = _sweep_item(wg, work, counts)
        # Read again, so that no register need hold the item's place through its steps.
        _finish_item(wg, Work(collect_item(box), box, work.key_slot, work.key_vectors), progress)
        counts = progress.counts
        item_count += 1
        item = _take_item(wg, item_count)
    tma.store_wait(0)
