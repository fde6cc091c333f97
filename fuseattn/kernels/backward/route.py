"""A route: the order in which a tile of keys meets its tiles of queries in the Hopper kernel.

Programs that share a tile of queries must reach it together, or its Q, dO and dQ cross HBM once for each. So a route
takes the tiles as they lie, where other schedules put the masked ones first:

| Under | It goes |
|---|---|
| Any mask | From the last tile down, as the head's other routes do |
| A sliding window | The same, but turned round, so that a tile has the same step in every route |
| Paired tiles of keys | Upwards for the longer of a pair: see `hopper/backward/claims.py` |

A row of the schedule is as `common/schedule.py` has it, and has one more word at its end: the place of the first full
tile. The full tiles follow each other from there, and may wrap round the route's end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.schedule import ALL_TILES, EMPTY, FIRST_TILE, FULL, LIST_CHUNK, PARTIAL


class Visited(NamedTuple):
    """A tile of keys' tiles of queries."""

    partial: tl.tensor  # how many
    full: tl.tensor
    earlier: tl.tensor  # of the partial ones, those before the last full one
    last: tl.tensor  # which


@triton.jit
def visited_tiles(classes: tl.tensor, stride: tl.tensor, count: tl.tensor) -> Visited:
    partial, full, earlier, last = 0, 0, 0, 0
    for chunk in range(0, count, LIST_CHUNK):
        tile = chunk + tl.arange(0, LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, EMPTY)
        is_partial = (kind == PARTIAL).to(tl.int32)
        earlier = tl.maximum(earlier, tl.max(tl.where(kind == FULL, partial + tl.cumsum(is_partial), 0)))
        last = tl.maximum(last, tl.max(tl.where(kind != EMPTY, tile, 0)))
        partial += tl.sum(is_partial)
        full += tl.sum((kind == FULL).to(tl.int32))
    return Visited(partial, full, earlier, last)


@triton.jit
def list_route(
    row: tl.tensor,
    classes: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    visited: Visited,
    slides: tl.tensor,
    ascends: tl.tensor,
) -> None:
    """Fills a row. If all tiles are empty, it lists tile zero as masked."""
    length = tl.maximum(visited.partial + visited.full, 1)
    turn = tl.where(slides, (count - 1 - visited.last) % length, 0)
    first_full = tl.where(ascends, visited.earlier, visited.partial - visited.earlier + turn) % length
    if visited.partial + visited.full == 0:
        tl.store(row + FIRST_TILE, 0)
    tl.store(row, length - visited.full)
    tl.store(row + ALL_TILES, length)
    tl.store(row + FIRST_TILE + count, first_full)
    partial, full = 0, 0
    for chunk in range(0, count, LIST_CHUNK):
        tile = chunk + tl.arange(0, LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, EMPTY)
        is_partial, is_full = (kind == PARTIAL).to(tl.int32), (kind == FULL).to(tl.int32)
        # Counted upwards, from one: the earlier partial tiles, the full ones, and the other partial ones.
        number = partial + tl.cumsum(is_partial)
        number += tl.where(number > visited.earlier, visited.full, 0)
        number = tl.where(kind == FULL, visited.earlier + full + tl.cumsum(is_full), number)
        place = tl.where(ascends, number - 1, (length - number + turn) % length)
        tl.store(row + FIRST_TILE + place, tile, kind != EMPTY)
        partial += tl.sum(is_partial)
        full += tl.sum(is_full)
