"""Split-K and stream-K decode in plain Triton, and the kernel that merges their partial states."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.contract import Head
from ...common import softmax
from ...common.coordinates import Q_LEN, head_of
from ...common.signature import Operand, ScheduleTable
from ...common.softmax import LOWEST, Softmax
from ...common.wide_rows import NARROW_HEAD_SIZE
from ..prefill.kernel import Work, load_queries, no_keys_yet, store_results, sweep
from .arguments import DecodeGrid, Partial
from .stream_k import Batch, Part, packed_rows, segment_of, share_of


class Results(NamedTuple):
    out: Operand
    row_out: Operand
    partial: Partial
    grid: DecodeGrid


@triton.jit
def _first_slot(at: Head, query: tl.tensor, grid: DecodeGrid, captured: tl.tuple, tiles: tl.constexpr) -> tl.tuple:
    """A row's number, and the slot of its part zero. With stream-K, the sequences number their parts together."""
    within = (at.head * grid.groups + at.group).to(tl.int64) * captured[Q_LEN] + query
    row = at.batch.to(tl.int64) * grid.heads * grid.groups * captured[Q_LEN] + within
    if tiles.heads_are_sequences:
        within = at.group.to(tl.int64) * captured[Q_LEN] + query
    return row, within * (grid.parts + grid.sequences) if tiles.stream_k_sequences else row * grid.parts


@triton.jit
def store_statistics(
    state: Softmax, results: Results, at: Head, query: tl.tensor, part: Part, captured: tl.tuple, tiles: tl.constexpr
) -> None:
    """What the merge needs besides `store_part`."""
    partial = results.partial
    row, slot = _first_slot(at, query, results.grid, captured, tiles)
    exists = query < captured[Q_LEN]
    if tiles.stream_k_sequences:
        tl.store(partial.first_and_last + row * 2, part.number, exists & part.is_first)
        tl.store(partial.first_and_last + row * 2 + 1, part.number, exists & part.is_last)
    if tiles.merge_parts:
        tl.store(partial.max_and_sum + (slot + part.number) * 2, state.row_max, exists)
        tl.store(partial.max_and_sum + (slot + part.number) * 2 + 1, state.row_sum, exists)


@triton.jit
def store_part(
    state: Softmax,
    results: Results,
    at: Head,
    query: tl.tensor,
    feature: tl.tensor,
    part: Part,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Stores the results if this part is the only one, and else the weighted sums for the merge."""
    if part.is_first & part.is_last if tiles.stream_k_sequences else tiles.merge_parts == 0:
        store_results(state, results.out, results.row_out, at, query, feature, captured, site)
    else:
        _, slot = _first_slot(at, query, results.grid, captured, tiles)
        pointers = results.partial.weighted + (slot + part.number) * tiles.value_width + feature
        tl.store(pointers, state.weighted, query < captured[Q_LEN])


@triton.jit
def _load_parts(partial: Partial, slot: tl.tensor, count: tl.tensor, tiles: tl.constexpr) -> Softmax:
    """Up to `tiles.merge_parts` states, along the first axis. Past `count`, they are states of no keys."""
    part, feature = tl.arange(0, tiles.merge_parts)[:, None], tl.arange(0, tiles.value_width)[None, :]
    row_max = tl.load(partial.max_and_sum + (slot + part) * 2, part < count, LOWEST)
    row_sum = tl.load(partial.max_and_sum + (slot + part) * 2 + 1, part < count, 0.0)
    weighted = tl.load(partial.weighted + (slot + part) * tiles.value_width + feature, part < count, 0.0)
    return Softmax(weighted, row_max, row_sum)


@triton.jit
def fuseattn_decode(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    row_out: tl.tuple,
    partial: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    q, k, v, grid, schedule = Operand(*q), Operand(*k), Operand(*v), DecodeGrid(*grid), ScheduleTable(*schedule)
    results, batch = Results(Operand(*out), Operand(*row_out), Partial(*partial), grid), Batch(grid, captured, schedule)
    if tiles.overlap_launch:
        tl.extra.cuda.gdc_launch_dependents()
    row, feature = tl.arange(0, tiles.rows), tl.arange(0, tiles.value_width)
    share = share_of(tl.arange(0, tiles.stream_k_sequences + (tiles.stream_k_sequences == 0)), batch, site, tiles)
    offset = share.offset
    # Addresses that were hoisted out of this loop would crowd the registers of the inner one.
    for n in tl.range(share.end_sequence - share.first_sequence, disable_licm=True):
        segment, offset = segment_of(share.first_sequence + n, offset, share, batch, site, tiles)
        at, _ = packed_rows(segment, row[:, None], tiles)
        _, query = packed_rows(segment, row, tiles)
        work = Work(load_queries(q, at, query, captured, site, tiles), k, v, schedule, segment.walk, at, query)
        state = sweep(no_keys_yet(tiles), work, segment.first_step, segment.end_step, captured, site, tiles, True)
        state = softmax.as_columns(state)
        store_statistics(state, results, at, query[:, None], segment.part, captured, tiles)
        store_part(state, results, at, query[:, None], feature[None, :], segment.part, captured, site, tiles)


@triton.jit
def fuseattn_merge(
    out: tl.tuple,
    row_out: tl.tuple,
    partial: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Merges the parts of one row, and stores its results."""
    out, row_out, partial, grid = Operand(*out), Operand(*row_out), Partial(*partial), DecodeGrid(*grid)
    owner, position = tl.program_id(0) // captured[Q_LEN], tl.program_id(0) % captured[Q_LEN]
    at = head_of(owner, grid.heads, grid.groups)
    row, slot = _first_slot(at, position, grid, captured, tiles)
    query, feature = position + tl.zeros([1, 1], tl.int32), tl.arange(0, tiles.value_width)[None, :]
    if tiles.overlap_launch:
        tl.extra.cuda.gdc_wait()
    if tiles.stream_k_sequences:
        first, end = tl.load(partial.first_and_last + row * 2), tl.load(partial.first_and_last + row * 2 + 1) + 1
        if end - first > 1:  # a sequence that one program held is finished already
            state = softmax.merge(_load_parts(partial, slot + first, end - first, tiles), None)
            for part in range(first + tiles.merge_parts, end, tiles.merge_parts):
                state = softmax.merge(_load_parts(partial, slot + part, end - part, tiles), state)
            store_results(state, out, row_out, at, query, feature, captured, site)
    else:
        state = softmax.merge(_load_parts(partial, slot, grid.parts, tiles), None)
        if tiles.value_width > NARROW_HEAD_SIZE:  # then the registers may not hold all parts
            for part in range(tiles.merge_parts, grid.parts, tiles.merge_parts):
                state = softmax.merge(_load_parts(partial, slot + part, grid.parts - part, tiles), state)
        store_results(state, out, row_out, at, query, feature, captured, site)
