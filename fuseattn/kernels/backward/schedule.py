"""Fills the backward kernels' schedules. `common/schedule.py` has their format."""

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..common.coordinates import Q_LEN, head_of
from ..common.schedule import EMPTY, FIRST_TILE, FULL, LIST_CHUNK, PARTIAL, list_classes
from . import config
from .arguments import RangeLists
from .route import list_route, visited_tiles

SCHEDULE_TILE = tl.constexpr(config.SCHEDULE_TILE)


@triton.jit
def _neighbours(key_tile: tl.tensor, last: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor) -> tl.tuple:
    """Tiles of scores, and whether each exists. Triton wants four. `last` is the last tile of queries that sees ours.

    | n | Tile of keys | Tile of queries | A sliding window visits it |
    |---|---|---|---|
    | 0 and 3 | The previous | `last` | No |
    | 1 | The next | `last + 1` | Yes |
    | 2 | The next | `last + 2` | No |
    """
    n = tl.arange(0, 4)
    query_tile, key_tile = last + tl.where(n < 3, n, 0), key_tile + tl.where(n % 3 == 0, -1, 1)
    return query_tile, key_tile, (query_tile < query_tiles) & (key_tile >= 0) & (key_tile < key_tiles)


@triton.jit
def _slides(are_visited: tl.tensor) -> tl.tensor:
    """Of the `_neighbours`."""
    return tl.min((are_visited == (tl.arange(0, 4) == 1)).to(tl.int32)) != 0


@triton.jit
def fuseattn_backward_list_tiles(
    table: tl.tensor, classes: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, ascending: tl.tensor
) -> None:
    """Lists, for each tile of keys, the tiles of queries that see it. `ascending` is as `RangeLists` has it."""
    owner, column = tl.program_id(0).to(tl.int64) // key_tiles, tl.program_id(0) % key_tiles
    row = table + tl.program_id(0).to(tl.int64) * (query_tiles + FIRST_TILE + (ascending is not None))
    classes += owner * query_tiles * key_tiles * 2
    if ascending is None:
        list_classes(row, classes + column * 2, 2 * key_tiles, query_tiles)
    else:
        visited = visited_tiles(classes + column * 2, 2 * key_tiles, query_tiles)
        query_tile, key_tile, exists = _neighbours(column, visited.last, query_tiles, key_tiles)
        kind = tl.load(classes + (query_tile.to(tl.int64) * key_tiles + key_tile) * 2, exists, EMPTY)
        slides = _slides(kind != EMPTY)
        list_route(row, classes + column * 2, 2 * key_tiles, query_tiles, visited, slides, column < ascending)


@triton.jit
def _classes_by_range(
    at: Head, first_query: tl.tensor, first_key: tl.tensor, captured: tl.tuple, site: tl.constexpr
) -> tl.tensor:
    query_end, key_end = tl.minimum(first_query + SCHEDULE_TILE, captured[Q_LEN]), first_key + SCHEDULE_TILE
    start, stop, full_start, full_stop = site.key_ranges(at, first_query, query_end - 1, captured)
    is_full = (full_start <= first_key) & (key_end <= full_stop) & (query_end - first_query == SCHEDULE_TILE)
    is_visited = tl.maximum(start, first_key) < tl.minimum(stop, key_end)
    return tl.where(is_visited, tl.where(is_full, FULL, PARTIAL), EMPTY)


@triton.jit
def list_by_ranges(lists: RangeLists, number: tl.tensor, captured: tl.tuple, site: tl.constexpr) -> None:
    """Fills one row of either schedule. Of a tile's two words in `classes`, each schedule has one to itself."""
    owner, line = number // (lists.query_tiles + lists.key_tiles), number % (lists.query_tiles + lists.key_tiles)
    at, is_of_keys = head_of(owner, lists.heads, lists.groups), line >= lists.query_tiles
    owner = owner.to(tl.int64)
    classes = lists.classes + owner * lists.query_tiles * lists.key_tiles * 2
    if is_of_keys:
        line -= lists.query_tiles
        count, stride = line * 0 + lists.query_tiles, line * 0 + lists.key_tiles * 2
        row = lists.by_key + (owner * lists.key_tiles + line) * (count + FIRST_TILE + (lists.ascending is not None))
        classes += line * 2 + 1
    else:
        count, stride = line * 0 + lists.key_tiles, line * 0 + 2
        row = lists.by_query + (owner * lists.query_tiles + line) * (count + FIRST_TILE)
        classes += line.to(tl.int64) * lists.key_tiles * 2
    for chunk in range(0, count, LIST_CHUNK):
        tile = tl.minimum(chunk + tl.arange(0, LIST_CHUNK), count - 1)
        query_tile, key_tile = tl.where(is_of_keys, tile, line), tl.where(is_of_keys, line, tile)
        kind = _classes_by_range(at, query_tile * SCHEDULE_TILE, key_tile * SCHEDULE_TILE, captured, site)
        tl.store(classes + tile * stride, kind)
    tl.debug_barrier()
    if lists.ascending is not None:  # noqa: SIM102
        if is_of_keys:
            visited = visited_tiles(classes, stride, count)
            query_tile, key_tile, exists = _neighbours(line, visited.last, lists.query_tiles, lists.key_tiles)
            kind = _classes_by_range(at, query_tile * SCHEDULE_TILE, key_tile * SCHEDULE_TILE, captured, site)
            list_route(row, classes, stride, count, visited, _slides(exists & (kind != EMPTY)), line < lists.ascending)
            return
    list_classes(row, classes, stride, count)
