"""The order in which a tile of keys visits the tiles of queries, or the other way round.

The partly masked tiles come first. Each kind goes from the last tile to the first, so that under a causal mask all
programs of a head move through the L2 cache together. The Hopper kernel has its own order: `route.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..common.schedule import ALL_TILES, FIRST_TILE, schedule_row
from ..common.signature import ScheduleTable
from .row_stats import HUGE_ROWS
from .schedule import SCHEDULE_TILE


class Walk(NamedTuple):
    masked_steps: tl.tensor
    steps: tl.tensor
    position: tl.tensor  # where its list begins in the schedule, or without one the number of tiles


class Steps(NamedTuple):
    """One program's part of a walk. Each tile counts once for every head of Q that the program takes."""

    first: tl.tensor
    first_unmasked: tl.tensor
    end: tl.tensor


@triton.jit
def plan_walk(
    at: Head,
    first: tl.tensor,
    owned_length: tl.tensor,
    stepped_length: tl.tensor,
    schedule: ScheduleTable,
    tiles: tl.constexpr,
) -> Walk:
    """For the tile that begins at `first` on the owned axis."""
    if tiles.scheduled:
        row = schedule_row(schedule, at, first, SCHEDULE_TILE)
        ratio: tl.constexpr = SCHEDULE_TILE // tiles.step
        masked_steps = tl.load(schedule.pointer + row) * ratio
        walk = Walk(masked_steps, tl.load(schedule.pointer + row + ALL_TILES) * ratio, row + FIRST_TILE)
    else:
        steps = first * 0 + (stepped_length + (tiles.step - 1)) // tiles.step
        masked_steps = steps
        if not tiles.masks:  # then only tiles that pass an end
            masked_steps = tl.where(first + tiles.owned > owned_length, steps, steps - stepped_length // tiles.step)
        walk = Walk(masked_steps, steps, steps)
    return walk


@triton.jit
def masked_if_huge(walk: Walk, counters: tl.tensor, site: tl.constexpr) -> Walk:
    """Makes every step a masked one if any row is huge, since unmasked steps would leave out its origin."""
    if site.unmasked_scale is not None:
        masked_steps = tl.where(tl.load(counters + HUGE_ROWS) != 0, walk.steps, walk.masked_steps)
        walk = Walk(masked_steps, walk.steps, walk.position)
    return walk


@triton.jit
def step_start(step: tl.tensor, position: tl.tensor, schedule: ScheduleTable, tiles: tl.constexpr) -> tl.tensor:
    """The first row of a step's tile."""
    if tiles.scheduled:
        ratio: tl.constexpr = SCHEDULE_TILE // tiles.step
        tile = (tl.load(schedule.pointer + (position + step // ratio)) + step // ratio + 1) * ratio - 1 - step
    else:
        tile = position - 1 - step
    return tile * tiles.step


@triton.jit
def steps_of(walk: Walk, split: tl.tensor, tiles: tl.constexpr) -> Steps:
    first, end = walk.steps * split // tiles.query_splits, walk.steps * (split + 1) // tiles.query_splits
    return Steps(
        first * tiles.heads, tl.minimum(tl.maximum(walk.masked_steps, first), end) * tiles.heads, end * tiles.heads
    )
