"""How the programs of a decode kernel divide the keys.

A tile's rows run over `tiles.packed` heads, and then over queries. A column is the same tile in every sequence of the
batch, and each program works on one column.

- Split-K cuts each sequence's walk into `grid.parts` pieces, one for each program.
- Stream-K lays a column's walks end to end and cuts them into `grid.parts` equal shares, so that sequences of unequal
  lengths still load all programs alike. A share may reach over several sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.contract import Head
from ...common.coordinates import Q_LEN
from ...common.signature import ScheduleTable
from ...common.walk import plan_walk
from .arguments import DecodeGrid

_START_STEPS = tl.constexpr(2)  # what it costs to begin and end a sequence


class Batch(NamedTuple):
    """What the walks of all sequences follow from."""

    grid: DecodeGrid
    captured: tl.tuple
    schedule: ScheduleTable


class Share(NamedTuple):
    """A program's work. Lengths count steps times `grid.parts`, so that every cut is whole and no share is empty."""

    first_sequence: tl.tensor
    end_sequence: tl.tensor
    offset: tl.tensor  # how far into the first sequence it begins
    length: tl.tensor


class Part(NamedTuple):
    """Which of a row's partial states a segment gives."""

    number: tl.tensor
    is_first: tl.tensor
    is_last: tl.tensor


class Segment(NamedTuple):
    """The steps that a program takes in one sequence."""

    at: Head  # the first of the packed heads
    first_row: tl.tensor
    walk: tl.tuple
    first_step: tl.tensor
    end_step: tl.tensor
    part: Part


@triton.jit
def _locate(sequence: tl.tensor, column: tl.tensor, batch: Batch, site: tl.constexpr, tiles: tl.constexpr) -> tl.tuple:
    """A tile's first head, its first row and its walk."""
    grid, captured, schedule = batch
    packs, first_row = grid.groups // tiles.packed, column % grid.row_tiles * tiles.rows
    at = Head(sequence, column // grid.row_tiles // packs, column // grid.row_tiles % packs * tiles.packed)
    if tiles.heads_are_sequences:
        at = Head(sequence // grid.heads, sequence % grid.heads, at.group)
    last_query = tl.minimum((first_row + tiles.rows - 1) // tiles.packed, captured[Q_LEN] - 1)
    return at, first_row, plan_walk(at, first_row // tiles.packed, last_query, captured, schedule, site, tiles)


@triton.jit
def _columns(grid: DecodeGrid, tiles: tl.constexpr) -> tl.tensor:
    return (1 if tiles.heads_are_sequences else grid.heads) * (grid.groups // tiles.packed) * grid.row_tiles


@triton.jit
def share_of(sequences: tl.tensor, batch: Batch, site: tl.constexpr, tiles: tl.constexpr) -> Share:
    """This program's. `sequences` counts from zero, in a layout of the caller's choice."""
    grid = batch.grid
    if tiles.stream_k_sequences:
        column = tl.program_id(0) % _columns(grid, tiles)
        _, _, walks = _locate(tl.minimum(sequences, grid.sequences - 1), column, batch, site, tiles)
        costs = tl.where(sequences < grid.sequences, walks.steps + _START_STEPS, 0)
        ends, length = tl.cumsum(costs, 0), tl.sum(costs, 0).to(tl.int64)
        cut = tl.program_id(0) // _columns(grid, tiles) * length
        passed = ends.to(tl.int64) * grid.parts <= cut
        reached = (ends - costs).to(tl.int64) * grid.parts < cut + length
        offset = cut - tl.sum(tl.where(passed, costs, 0), 0).to(tl.int64) * grid.parts
        share = Share(tl.sum(passed.to(tl.int32), 0), tl.sum(reached.to(tl.int32), 0), offset, length)
    else:
        zero = tl.program_id(0) * 0
        share = Share(zero, zero + 1, zero, zero)
    return share


@triton.jit
def _step_at(cut: tl.tensor, span: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """steps * cut / span, within the walk. Any rounding does, since both programs beside a cut round it alike."""
    step = (tl.maximum(cut, 0).to(tl.float32) * (steps.to(tl.float32) / span.to(tl.float32))).to(tl.int32)
    return tl.where(cut < span, tl.minimum(step, steps), steps)


@triton.jit
def segment_of(
    sequence: tl.tensor, offset: tl.tensor, share: Share, batch: Batch, site: tl.constexpr, tiles: tl.constexpr
) -> tl.tuple:
    """`offset` is where the share begins, from this sequence's start. Returns the segment and the next one's offset.

    With split-K, `sequence` counts the pieces that the program has taken.
    """
    grid = batch.grid
    if tiles.stream_k_sequences:
        at, first_row, walk = _locate(sequence, tl.program_id(0) % _columns(grid, tiles), batch, site, tiles)
        span, end = (walk.steps + _START_STEPS).to(tl.int64) * grid.parts, offset + share.length
        first_step, end_step = _step_at(offset, span, walk.steps), _step_at(end, span, walk.steps)
        part = Part(tl.program_id(0) // _columns(grid, tiles) + sequence, offset <= 0, end >= span)
        offset -= span
    else:
        splits, columns = grid.parts, _columns(grid, tiles)
        piece = tl.program_id(0) + sequence * tl.num_programs(0)
        split, owner = piece % splits, piece // splits
        at, first_row, walk = _locate(owner // columns, owner % columns, batch, site, tiles)
        # The first splits hold the masked tiles, so they are the ones to get fewer steps.
        each, shorter = walk.steps // splits, splits - walk.steps % splits
        first_step = split * each + tl.maximum(split - shorter, 0)
        end_step = (split + 1) * each + tl.maximum(split + 1 - shorter, 0)
        part = Part(split, split == 0, split == splits - 1)
    return Segment(at, first_row, walk, first_step, end_step, part), offset


@triton.jit
def packed_rows(segment: Segment, within: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    """The heads and the queries of these rows of the tile."""
    at, row = segment.at, segment.first_row + within
    return Head(at.batch, at.head, at.group + row % tiles.packed), row // tiles.packed
