"""The order in which a tile of queries visits the tiles of keys: the partly masked ones first, then the full ones.

Each kind goes from the last keys to the first. A walk has at least one step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head
from .coordinates import KV_LEN
from .schedule import ALL_TILES, FIRST_TILE, schedule_row
from .signature import ScheduleTable


class ListedWalk(NamedTuple):
    """Under a mask that depends on data, a schedule lists the tiles."""

    masked_steps: tl.tensor
    steps: tl.tensor
    listing: tl.tensor  # where the list begins in the schedule


class RangeWalk(NamedTuple):
    """Under any other, they form a range, with a range of full tiles inside. The ends count tiles."""

    masked_steps: tl.tensor
    steps: tl.tensor
    end: tl.tensor
    full_start: tl.tensor
    full_end: tl.tensor


@triton.jit
def plan_walk(
    at: Head,
    first_query: tl.tensor,
    last_query: tl.tensor,
    captured: tl.tuple,
    schedule: ScheduleTable,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tuple:
    if tiles.schedule_keys:
        row = schedule_row(schedule, at, first_query, tiles.schedule_rows)
        ratio: tl.constexpr = tiles.schedule_keys // tiles.keys
        masked_steps = tl.load(schedule.pointer + row) * ratio
        walk = ListedWalk(masked_steps, tl.load(schedule.pointer + row + ALL_TILES) * ratio, row + FIRST_TILE)
    else:
        start, stop, full_start, full_stop = site.key_ranges(at, first_query, last_query, captured)
        low = tl.minimum(start, captured[KV_LEN] - 1) // tiles.keys
        high = tl.maximum((stop + (tiles.keys - 1)) // tiles.keys, low + 1)
        full_low = tl.minimum(tl.maximum((full_start + (tiles.keys - 1)) // tiles.keys, low), high)
        full_high = tl.minimum(tl.maximum(full_stop // tiles.keys, full_low), high)
        walk = RangeWalk(high - low - (full_high - full_low), high - low, high, full_low, full_high)
    return walk


@triton.jit
def key_start(step: tl.tensor, walk: tl.tuple, schedule: ScheduleTable, tiles: tl.constexpr) -> tl.tensor:
    """The first key of a step's tile."""
    if tiles.schedule_keys:
        ratio: tl.constexpr = tiles.schedule_keys // tiles.keys
        tile = (tl.load(schedule.pointer + (walk.listing + step // ratio)) - step // ratio) * ratio + step
    else:
        # Three runs, each counted down: the masked tiles above the full ones, those below them, and the full ones.
        above, masked = walk.end - walk.full_end, walk.masked_steps
        origin = tl.where(
            step < above, walk.end, tl.where(step < masked, walk.full_start + above, walk.full_end + masked)
        )
        tile = origin - 1 - step
    return tile * tiles.keys
