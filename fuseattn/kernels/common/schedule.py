"""The tile schedule of a mask that depends on data.

It holds a row of int32 for each tile of queries: the number of partly masked key tiles, the number of key tiles to
visit, and then those tiles, the partly masked ones first.
"""

import triton
import triton.language as tl

from ..codegen.contract import Head
from .coordinates import KV_LEN, Q_LEN, head_of
from .signature import Grid, ScheduleTable

ALL_TILES, FIRST_TILE = tl.constexpr(1), tl.constexpr(2)  # places in a row
EMPTY, PARTIAL, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LIST_CHUNK = tl.constexpr(128)


@triton.jit
def schedule_row(schedule: ScheduleTable, at: Head, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Where the row lies of the tile that holds position `first`."""
    row = at.batch * schedule.batch_stride + at.head * schedule.head_stride + at.group * schedule.group_stride
    return row + first // TILE * schedule.tile_stride


@triton.jit
def _own_queries(sizes: Grid, captured: tl.tuple, ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr) -> tl.tuple:
    """This program's head, and its queries as a column that is padded with the last one."""
    heads, groups, query_tiles = sizes
    owner = tl.program_id(0) // query_tiles
    first = tl.program_id(0) % query_tiles * ROWS
    query = tl.minimum(first + tl.arange(0, PADDED_ROWS), tl.minimum(first + ROWS, captured[Q_LEN]) - 1)
    return head_of(owner, heads, groups), query[:, None]


@triton.jit
def fuseattn_classify_tiles(
    classes: tl.tensor,
    sizes: tl.tuple,
    key_tiles: tl.tensor,
    captured: tl.tuple,
    mask: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Stores each tile's class, and one key in it that every query keeps, or -1."""
    at, query = _own_queries(Grid(*sizes), captured, ROWS, PADDED_ROWS)
    first, last = tl.min(query), tl.max(query)
    for chunk in range(tl.program_id(1) * TILES, key_tiles, tl.num_programs(1) * TILES):
        key = chunk * KEYS + tl.arange(0, TILES * KEYS)[None, :]
        tile = chunk + tl.arange(0, TILES)
        kind, common = tile * 0, tile * 0 - 1
        if tl.max(mask.may_see(at, first, last, query, key, captured).to(tl.int32)) > 0 if mask.screens else True:
            any_sees, none_masks, all_see = mask.classify(at, first, last, query, key, captured)
            exists = key < captured[KV_LEN]
            visited = tl.max(tl.reshape((any_sees & exists).to(tl.int32), [TILES, KEYS]), 1)
            kind = visited + visited * tl.min(tl.reshape((none_masks & exists).to(tl.int32), [TILES, KEYS]), 1)
            common = tl.max(tl.reshape(tl.where(all_see & exists, key, -1), [TILES, KEYS]), 1)
        slot = classes + (tl.program_id(0).to(tl.int64) * key_tiles + tile) * 2
        tl.store(slot, kind, tile < key_tiles)
        tl.store(slot + 1, common, tile < key_tiles)


@triton.jit
def _anchored(at: Head, query: tl.tensor, key: tl.tensor, captured: tl.tuple, mask: tl.constexpr) -> tl.tensor:
    return mask.anchor(at, query, tl.minimum(tl.maximum(key, 0), captured[KV_LEN] - 1), captured)


@triton.jit
def _hides_a_row(
    at: Head, query: tl.tensor, classes: tl.tensor, key_tiles: tl.tensor, captured: tl.tuple, mask: tl.constexpr
) -> tl.tensor:
    """Whether some row may hide every key behind a finite constant. It would average them all, so none can be skipped.

    A row is safe if it sees one of three keys: one that all rows of the tile see, or its own on either diagonal.
    """
    common = -1
    for chunk in range(0, key_tiles, LIST_CHUNK):
        tile = chunk + tl.arange(0, LIST_CHUNK)
        common = tl.maximum(common, tl.max(tl.load(classes + tile * 2 + 1, tile < key_tiles, -1)))
    anchored = _anchored(at, query, query * 0 + common, captured, mask) | _anchored(at, query, query, captured, mask)
    anchored |= _anchored(at, query, query + (captured[KV_LEN] - captured[Q_LEN]), captured, mask)
    return tl.min(anchored.to(tl.int32)) == 0


@triton.jit
def list_classes(row: tl.tensor, classes: tl.tensor, stride: tl.tensor, count: tl.tensor) -> None:
    """Fills a row of a schedule from the classes of its tiles. If all are empty, it lists tile zero as masked.

    Each kind goes from the last tile to the first.
    """
    partial, full = 0, 0
    for chunk in range(0, count, LIST_CHUNK):
        tile = chunk + tl.arange(0, LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, EMPTY)
        partial += tl.sum((kind == PARTIAL).to(tl.int32))
        full += tl.sum((kind == FULL).to(tl.int32))
    if partial + full == 0:
        tl.store(row + FIRST_TILE, 0)
        partial = 1
    tl.store(row, partial)
    tl.store(row + ALL_TILES, partial + full)
    partial_end, full_end = partial, full
    for chunk in range(0, count, LIST_CHUNK):
        tile = chunk + tl.arange(0, LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, EMPTY)
        is_partial, is_full = (kind == PARTIAL).to(tl.int32), (kind == FULL).to(tl.int32)
        place = tl.where(kind == FULL, partial + full_end - tl.cumsum(is_full), partial_end - tl.cumsum(is_partial))
        tl.store(row + FIRST_TILE + place, tile, kind != EMPTY)
        partial_end -= tl.sum(is_partial)
        full_end -= tl.sum(is_full)


@triton.jit
def fuseattn_list_tiles(
    table: tl.tensor,
    classes: tl.tensor,
    sizes: tl.tuple,
    key_tiles: tl.tensor,
    captured: tl.tuple,
    mask: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    """Settles the classes and lists them. With `WHOLE_ROWS`, a tile that passes the last query is never full."""
    at, query = _own_queries(Grid(*sizes), captured, ROWS, PADDED_ROWS)
    classes += tl.program_id(0).to(tl.int64) * key_tiles * 2
    if mask.needs_anchor or WHOLE_ROWS:
        least, most = EMPTY, FULL
        if mask.needs_anchor:
            least = tl.where(_hides_a_row(at, query, classes, key_tiles, captured, mask), PARTIAL, EMPTY)
        if WHOLE_ROWS:
            most = tl.where(tl.min(query) + ROWS > captured[Q_LEN], PARTIAL, FULL)
        for chunk in range(0, key_tiles, LIST_CHUNK):
            tile = chunk + tl.arange(0, LIST_CHUNK)
            kind = tl.load(classes + tile * 2, tile < key_tiles)
            tl.store(classes + tile * 2, tl.minimum(tl.maximum(kind, least), most), tile < key_tiles)
        tl.debug_barrier()
    list_classes(table + tl.program_id(0).to(tl.int64) * (key_tiles + FIRST_TILE), classes, 2, key_tiles)


@triton.jit
def fuseattn_schedule(
    table: tl.tensor,
    classes: tl.tensor,
    sizes: tl.tuple,
    key_tiles: tl.tensor,
    captured: tl.tuple,
    mask: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Both steps in one launch, where a row of tiles is one chunk."""
    fuseattn_classify_tiles(classes, sizes, key_tiles, captured, mask, ROWS, PADDED_ROWS, KEYS, TILES)
    tl.debug_barrier()
    fuseattn_list_tiles(table, classes, sizes, key_tiles, captured, mask, ROWS, PADDED_ROWS, WHOLE_ROWS)
