"""The order in which a tile of keys visits the tiles of queries, or the other way round.

A walk is (partly masked steps, all steps, what `step_start` needs). The last tiles come first, so that under a causal
mask all programs of a head move through the L2 cache together.
"""

import triton
import triton.language as tl

from ...cost import backward

SCHEDULE_TILE = tl.constexpr(backward.SCHEDULE_TILE)


@triton.jit
def plan_walk(at: tl.tuple, first: tl.tensor, lengths: tl.tuple, schedule: tl.tuple, tiles: tl.constexpr) -> tl.tuple:
    """`lengths` are those of the owned axis and of the stepped one."""
    if tiles.scheduled:
        row = at[0] * schedule[1] + at[1] * schedule[2] + at[2] * schedule[3] + first // SCHEDULE_TILE * schedule[4]
        ratio: tl.constexpr = SCHEDULE_TILE // tiles.step
        walk = (tl.load(schedule[0] + row) * ratio, tl.load(schedule[0] + row + 1) * ratio, row + 2)
    else:
        steps = first * 0 + (lengths[1] + (tiles.step - 1)) // tiles.step
        partial = steps
        if not tiles.masks:
            partial = tl.where(first + tiles.owned > lengths[0], steps, steps - lengths[1] // tiles.step)
        walk = (partial, steps, steps)
    return walk


@triton.jit
def step_start(step: tl.tensor, position: tl.tensor, schedule: tl.tuple, tiles: tl.constexpr) -> tl.tensor:
    if tiles.scheduled:
        ratio: tl.constexpr = SCHEDULE_TILE // tiles.step
        tile = (tl.load(schedule[0] + (position + step // ratio)) + step // ratio + 1) * ratio - 1 - step
    else:
        tile = position - 1 - step
    return tile * tiles.step


@triton.jit
def share_of(walk: tl.tuple, split: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    """A program's first step, first unmasked step and end, each counted once for every head that it takes."""
    first, end = walk[1] * split // tiles.query_splits, walk[1] * (split + 1) // tiles.query_splits
    return first * tiles.heads, tl.minimum(tl.maximum(walk[0], first), end) * tiles.heads, end * tiles.heads
