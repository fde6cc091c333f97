"""The tile schedule of a mask that depends on data.

It holds a row of int32 for each tile of queries: the number of partly masked key tiles, the number of key tiles to
visit, and then those tiles, the partly masked ones first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..ir.evaluate import Captured
from ..ir.expr import INDEX_LIMIT, walk
from ..ir.masks import Mask
from .call import STEP_QUERIES
from .generated import flatten, schedule_functions, signature_of, varying_places, with_varying
from .launcher import Launcher, Varying

_EMPTY, _PARTIAL, _FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_LIST_CHUNK = tl.constexpr(128)


@triton.jit
def _position(sizes: tl.tuple, captured: tl.tuple, ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr) -> tl.tuple:
    heads, groups, query_tiles = sizes
    owner = tl.program_id(0) // query_tiles
    first = tl.program_id(0) % query_tiles * ROWS
    query = tl.minimum(first + tl.arange(0, PADDED_ROWS), tl.minimum(first + ROWS, captured[0]) - 1)
    return (owner // groups // heads, owner // groups % heads, owner % groups), query[:, None]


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
    at, query = _position(sizes, captured, ROWS, PADDED_ROWS)
    first, last = tl.min(query), tl.max(query)
    for chunk in range(tl.program_id(1) * TILES, key_tiles, tl.num_programs(1) * TILES):
        key = chunk * KEYS + tl.arange(0, TILES * KEYS)[None, :]
        ever, always, kept = mask.classify(at, first, last, query, key, captured)
        exists = key < captured[1]
        visited = tl.max(tl.reshape((ever & exists).to(tl.int32), [TILES, KEYS]), 1)
        full = tl.min(tl.reshape((always & exists).to(tl.int32), [TILES, KEYS]), 1)
        common = tl.max(tl.reshape(tl.where(kept & exists, key, -1), [TILES, KEYS]), 1)
        tile = chunk + tl.arange(0, TILES)
        slot = classes + (tl.program_id(0).to(tl.int64) * key_tiles + tile) * 2
        tl.store(slot, visited + visited * full, tile < key_tiles)
        tl.store(slot + 1, common, tile < key_tiles)


@triton.jit
def _anchored(at: tl.tuple, query: tl.tensor, key: tl.tensor, captured: tl.tuple, mask: tl.constexpr) -> tl.tensor:
    return mask.anchor(at, query, tl.minimum(tl.maximum(key, 0), captured[1] - 1), captured)


@triton.jit
def _hides_a_row(
    at: tl.tuple, query: tl.tensor, classes: tl.tensor, key_tiles: tl.tensor, captured: tl.tuple, mask: tl.constexpr
) -> tl.tensor:
    """A row that may hide every key behind a finite constant averages them all, so nothing can be skipped."""
    common = -1
    for chunk in range(0, key_tiles, _LIST_CHUNK):
        tile = chunk + tl.arange(0, _LIST_CHUNK)
        common = tl.maximum(common, tl.max(tl.load(classes + tile * 2 + 1, tile < key_tiles, -1)))
    anchored = _anchored(at, query, query * 0 + common, captured, mask) | _anchored(at, query, query, captured, mask)
    anchored |= _anchored(at, query, query + (captured[1] - captured[0]), captured, mask)
    return tl.min(anchored.to(tl.int32)) == 0


@triton.jit
def list_classes(row: tl.tensor, classes: tl.tensor, stride: tl.tensor, count: tl.tensor) -> None:
    partial, full = 0, 0
    for chunk in range(0, count, _LIST_CHUNK):
        tile = chunk + tl.arange(0, _LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, _EMPTY)
        partial += tl.sum((kind == _PARTIAL).to(tl.int32))
        full += tl.sum((kind == _FULL).to(tl.int32))
    if partial + full == 0:
        tl.store(row + 2, 0)
        partial = 1
    tl.store(row, partial)
    tl.store(row + 1, partial + full)
    partial_end, full_end = partial, partial + full
    for chunk in range(0, count, _LIST_CHUNK):
        tile = chunk + tl.arange(0, _LIST_CHUNK)
        kind = tl.load(classes + tile * stride, tile < count, _EMPTY)
        is_partial, is_full = (kind == _PARTIAL).to(tl.int32), (kind == _FULL).to(tl.int32)
        place = tl.where(kind == _FULL, full_end - tl.cumsum(is_full), partial_end - tl.cumsum(is_partial))
        tl.store(row + 2 + place, tile, kind != _EMPTY)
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
    at, query = _position(sizes, captured, ROWS, PADDED_ROWS)
    classes += tl.program_id(0).to(tl.int64) * key_tiles * 2
    if mask.needs_anchor or WHOLE_ROWS:
        least, most = _EMPTY, _FULL
        if mask.needs_anchor:
            least = tl.where(_hides_a_row(at, query, classes, key_tiles, captured, mask), _PARTIAL, _EMPTY)
        if WHOLE_ROWS:
            most = tl.where(tl.min(query) + ROWS > captured[0], _PARTIAL, _FULL)
        for chunk in range(0, key_tiles, _LIST_CHUNK):
            tile = chunk + tl.arange(0, _LIST_CHUNK)
            kind = tl.load(classes + tile * 2, tile < key_tiles)
            tl.store(classes + tile * 2, tl.minimum(tl.maximum(kind, least), most), tile < key_tiles)
        tl.debug_barrier()
    list_classes(table + tl.program_id(0).to(tl.int64) * (key_tiles + 2), classes, 2, key_tiles)


@functools.lru_cache(maxsize=1024)
def _has_dynamic_keys(mask: Mask) -> bool:
    return any(expr.op == "key" and expr.value == INDEX_LIMIT for expr in walk(*mask.roots))


class TileLister:
    """Fills a contiguous table shaped (batch, head, group, query tile, entry), and returns the tiles' classes."""

    def __init__(
        self,
        mask: Mask,
        owners: Sequence[int],
        lengths: tuple[int, int],
        tile: tuple[int, int],
        like: Captured,
        whole_rows: bool = False,
    ) -> None:
        functions, (rows, keys) = schedule_functions(mask, signature_of(like)), tile
        padded_rows = triton.next_power_of_2(min(rows, lengths[0]))
        tiles = max(1, min(16384 // padded_rows if functions.scans_tiles else 2048, 2048) // keys)
        self._lengths, self._shape = lengths, (*owners, triton.cdiv(lengths[0], rows), triton.cdiv(lengths[1], keys))
        programs, chunks = math.prod(self._shape[:4]), min(triton.cdiv(self._shape[4], tiles), 1024)
        grows = lengths[0] <= STEP_QUERIES and _has_dynamic_keys(mask)
        self._varying = varying_places(mask.roots, signature_of(like)) if grows else ()
        self._classify = Launcher(fuseattn_classify_tiles, programs, chunks, varies=grows, num_warps=8)
        self._list = Launcher(fuseattn_list_tiles, programs, varies=grows)
        self._fixed, self._tiling = (functions, rows, padded_rows), (keys, tiles)
        self._whole_rows = whole_rows and lengths[0] % rows != 0

    def __call__(self, table: Tensor, captured: Captured) -> Tensor:
        classes = table.new_empty((*self._shape, 2))
        flat = with_varying(flatten((*self._lengths, 1), captured), self._varying, len(captured.scalars))
        key_tiles = Varying(self._shape[4]) if self._varying else self._shape[4]
        shared = (self._shape[1:4], key_tiles, flat, *self._fixed)
        self._classify(classes, *shared, *self._tiling)
        self._list(table, classes, *shared, self._whole_rows)
        return classes
