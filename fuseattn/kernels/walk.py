"""The order in which a tile of queries visits the tiles of keys: the partly masked ones first, then the full ones.

A walk is a tuple of int32: partial tiles, all tiles (at least one), then what `key_start` needs. A schedule is its
table and four strides.
"""

import triton
import triton.language as tl


@triton.jit
def plan_walk(
    at: tl.tuple,
    first_query: tl.tensor,
    last_query: tl.tensor,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tuple:
    if tiles.schedule_keys:
        row = at[0] * schedule[1] + at[1] * schedule[2] + at[2] * schedule[3]
        row += first_query // tiles.schedule_rows * schedule[4]
        ratio: tl.constexpr = tiles.schedule_keys // tiles.keys
        walk = (tl.load(schedule[0] + row) * ratio, tl.load(schedule[0] + row + 1) * ratio, row + 2)
    else:
        start, stop, full_start, full_stop = site.key_ranges(at, first_query, last_query, captured)
        low = tl.minimum(start, captured[1] - 1) // tiles.keys
        high = tl.maximum((stop + (tiles.keys - 1)) // tiles.keys, low + 1)
        full_low = tl.minimum(tl.maximum((full_start + (tiles.keys - 1)) // tiles.keys, low), high)
        full_high = tl.minimum(tl.maximum(full_stop // tiles.keys, full_low), high)
        walk = (high - low - (full_high - full_low), high - low, high, full_low, full_high)
    return walk


@triton.jit
def key_start(step: tl.tensor, walk: tl.tuple, schedule: tl.tuple, tiles: tl.constexpr) -> tl.tensor:
    if tiles.schedule_keys:
        ratio: tl.constexpr = tiles.schedule_keys // tiles.keys
        tile = (tl.load(schedule[0] + (walk[2] + step // ratio)) - step // ratio) * ratio + step
    else:
        high, full_low, full_high = walk[2:]
        above = high - full_high
        tile = tl.where(step < above, high, tl.where(step < walk[0], full_low + above, full_high + walk[0])) - 1 - step
    return tile * tiles.keys
