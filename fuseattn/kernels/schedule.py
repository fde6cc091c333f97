"""The tile schedule of a mask that depends on data.

It holds a row of int32 for each tile of queries: the number of partly masked key tiles, the number of key tiles to
visit, and then those tiles, the partly masked ones first.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..ir.evaluate import Captured
from ..ir.masks import Mask
from .generated import flatten, schedule_functions, signature_of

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
def fuseattn_list_tiles(
    table: tl.tensor,
    classes: tl.tensor,
    sizes: tl.tuple,
    key_tiles: tl.tensor,
    captured: tl.tuple,
    mask: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
) -> None:
    at, query = _position(sizes, captured, ROWS, PADDED_ROWS)
    classes += tl.program_id(0).to(tl.int64) * key_tiles * 2
    table += tl.program_id(0).to(tl.int64) * (key_tiles + 2)
    partial, full, common = 0, 0, -1
    for chunk in range(0, key_tiles, _LIST_CHUNK):
        tile = chunk + tl.arange(0, _LIST_CHUNK)
        kind = tl.load(classes + tile * 2, tile < key_tiles, _EMPTY)
        partial += tl.sum((kind == _PARTIAL).to(tl.int32))
        full += tl.sum((kind == _FULL).to(tl.int32))
        common = tl.maximum(common, tl.max(tl.load(classes + tile * 2 + 1, tile < key_tiles, -1)))
    visit_all = partial < 0
    if mask.needs_anchor:
        # A row that may hide every key behind a finite constant averages them all, so nothing can be skipped.
        anchored = _anchored(at, query, query * 0 + common, captured, mask) | _anchored(
            at, query, query, captured, mask
        )
        anchored |= _anchored(at, query, query + (captured[1] - captured[0]), captured, mask)
        visit_all = tl.min(anchored.to(tl.int32)) == 0
    partial = tl.where(visit_all, key_tiles - full, partial)
    if partial + full == 0:
        tl.store(table + 2, 0)
        partial = 1
    tl.store(table, partial)
    tl.store(table + 1, partial + full)
    partial_end, full_end = partial, partial + full
    for chunk in range(0, key_tiles, _LIST_CHUNK):
        tile = chunk + tl.arange(0, _LIST_CHUNK)
        kind = tl.load(classes + tile * 2, tile < key_tiles, -1)
        is_partial = ((kind == _PARTIAL) | (visit_all & (kind == _EMPTY))).to(tl.int32)
        is_full = (kind == _FULL).to(tl.int32)
        place = tl.where(kind == _FULL, full_end - tl.cumsum(is_full), partial_end - tl.cumsum(is_partial))
        tl.store(table + 2 + place, tile, is_partial + is_full > 0)
        partial_end -= tl.sum(is_partial)
        full_end -= tl.sum(is_full)


def fill(table: Tensor, mask: Mask, lengths: tuple[int, int], tile: tuple[int, int], captured: Captured) -> None:
    """`table` is contiguous and shaped (batch, head, group, query tile, entry)."""
    flat = flatten((*lengths, 1), captured)
    functions = schedule_functions(mask, signature_of(captured))
    programs, key_tiles = table[..., 0].numel(), table.shape[-1] - 2
    rows, keys = tile
    padded_rows = triton.next_power_of_2(min(rows, lengths[0]))
    tiles = max(1, min(16384 // padded_rows if functions.scans_tiles else 2048, 2048) // keys)
    classes = table.new_empty(programs, key_tiles, 2)
    shared = (tuple(table.shape[1:4]), key_tiles, flat, functions, rows, padded_rows)
    fuseattn_classify_tiles[programs, min(triton.cdiv(key_tiles, tiles), 1024)](
        classes, *shared, keys, tiles, num_warps=8
    )
    fuseattn_list_tiles[(programs,)](table, classes, *shared)
