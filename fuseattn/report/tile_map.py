"""Which tiles of the score matrix a kernel visits, as far as that follows from the indices alone."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cost.problem import ceil_div
from ..ir.analysis.masks import Mask
from ..ir.analysis.tiles import RowBounds, key_ranges
from ..ir.build import all_of, any_of
from ..ir.evaluate import Captured, evaluate
from ..ir.expr import FALSE, TRUE, Expr, walk
from ..ir.recursion import recursive
from ..torch_private.operators import outside_modes

_CPU = torch.device("cpu")
# Beyond these, an even sample stands for the whole.
_MAX_HEADS, _MAX_ROWS, _MAX_COLUMNS = 16, 512, 2048
_MAX_SCANNED, _MAX_SCANNED_AT_ONCE = 2**26, 2**22


class Tile(enum.IntEnum):
    SKIPPED = 0
    SKIPPED_IF_ANCHORED = 1  # a row that a finite mask hides wholly averages every value, and the data may make one
    BY_DATA = 2
    PARTIAL = 3
    FULL = 4


@dataclass(frozen=True)
class Tiling:
    mask: Mask
    sizes: tuple[int, int, int, int, int]  # batch, head, group, queries, keys
    tile: tuple[int, int]  # queries, keys
    scalars: tuple[int, ...]
    scheduled: bool


def skipped_share(tiling: Tiling, kind: Tile = Tile.SKIPPED) -> float:
    """Of either kind of skipped tile. A closed form is counted, since a sample of the keys could miss a window."""
    if kind != _skipped_kind(tiling.mask):
        return 0.0
    with outside_modes():
        if tiling.scheduled:
            return int((tile_map(tiling) == kind).sum()) / tile_map(tiling).numel()
        skipped = torch.stack([head.skipped_in_closed_form(_known(tiling.mask)) for head in _heads(tiling)])
        return int(skipped.sum()) / (skipped.numel() * ceil_div(tiling.sizes[4], tiling.tile[1]))


@functools.lru_cache(maxsize=64)
def tile_map(tiling: Tiling) -> Tensor:
    """A `Tile` for each head that differs, tile of queries and tile of keys, or for a sample of each."""
    with outside_modes():
        tiles = torch.stack([head.tiles(_known(tiling.mask)) for head in _heads(tiling)])
        if _by_data(tiling.mask.keep):
            tiles.masked_fill_(tiles == Tile.PARTIAL, Tile.BY_DATA)
        return tiles.masked_fill_(tiles == Tile.SKIPPED, _skipped_kind(tiling.mask))


def _skipped_kind(mask: Mask) -> Tile:
    return Tile.SKIPPED_IF_ANCHORED if _by_data(mask.anchor) else Tile.SKIPPED


def _known(mask: Mask) -> Mask:
    """What follows from the indices alone."""
    return Mask(_relaxed(mask.keep, TRUE), _relaxed(mask.full, FALSE), None if _by_data(mask.anchor) else mask.anchor)


def _heads(tiling: Tiling) -> list[_Head]:
    axes, read = ("batch", "head", "group"), {name for root in _known(tiling.mask).roots for name in root.reads}
    extents = [size if axis in read else 1 for axis, size in zip(axes, tiling.sizes, strict=False)]
    heads = _sample(math.prod(extents), _MAX_HEADS)
    places = zip(*torch.unravel_index(heads, extents), strict=True)
    return [_Head(tiling, dict(zip(axes, at, strict=True)), len(heads)) for at in places]


def _by_data(condition: Expr | None) -> bool:
    return condition is not None and "load" in condition.reads


@recursive
def _relaxed(condition: Expr, unknown: Expr) -> Expr:
    """The condition with `unknown` for each of its parts that reads a tensor."""
    if not _by_data(condition):
        return condition
    if condition.op in ("logical_and", "logical_or"):
        return (all_of if condition.op == "logical_and" else any_of)(*(_relaxed(x, unknown) for x in condition.args))
    return unknown


def _sample(count: int, most: int) -> Tensor:
    taken = min(count, most)
    return (2 * torch.arange(taken, device=_CPU) + 1) * count // (2 * taken)


class _Head:
    """Classes one head's tiles by the rules that the kernels follow."""

    def __init__(self, tiling: Tiling, place: dict[str, Tensor], heads: int) -> None:
        self._tiling, self._heads = tiling, heads
        self._queries, self._keys = tiling.sizes[3:]
        lengths = {"queries": self._queries, "keys": self._keys}
        self._leaves = place | {name: torch.tensor(length, device=_CPU) for name, length in lengths.items()}

    def tiles(self, mask: Mask) -> Tensor:
        visited, full = self._scanned(mask) if self._tiling.scheduled else self._in_closed_form(mask)
        return torch.where(visited, torch.where(full, Tile.FULL, Tile.PARTIAL), Tile.SKIPPED).to(torch.uint8)

    def _first_queries(self, most: int) -> Tensor:
        rows = self._tiling.tile[0]
        return _sample(ceil_div(self._queries, rows), most) * rows

    def _first_keys(self, rows: int, most: int) -> Tensor:
        """Of the tiles in each of so many rows. A regular sample could miss a band, or fall in step with stripes."""
        width = self._tiling.tile[1]
        count = ceil_div(self._keys, width)
        taken = min(count, most)
        jitter = torch.randint(count, (rows, taken), generator=torch.Generator().manual_seed(0), device=_CPU)
        return (torch.arange(taken, device=_CPU) * count + jitter) // taken * width

    def skipped_in_closed_form(self, mask: Mask) -> Tensor:
        """How many tiles each sampled row of tiles skips."""
        first, width = self._first_queries(_MAX_ROWS), self._tiling.tile[1]
        start, stop = (self._value(end, first).expand_as(first) for end in key_ranges(mask).visit)
        visited = ((stop + width - 1) // width - start // width).clamp(min=0) * (start < self._keys)
        return ceil_div(self._keys, width) - visited

    def _value(self, expr: Expr, first: Tensor, **leaves: Tensor) -> Tensor:
        last = (first + self._tiling.tile[0]).clamp(max=self._queries) - 1
        leaves |= self._leaves | {"first_query": first, "last_query": last}
        return evaluate(expr, leaves, Captured(scalars=self._tiling.scalars), _CPU)

    def _in_closed_form(self, mask: Mask) -> tuple[Tensor, Tensor]:
        first, ranges = self._first_queries(_MAX_ROWS)[:, None], key_ranges(mask)
        start, stop, full_start, full_stop = (self._value(end, first) for end in (*ranges.visit, *ranges.full))
        low = self._first_keys(len(first), _MAX_COLUMNS)
        high = (low + self._tiling.tile[1]).clamp(max=self._keys)
        return (start < high) & (low < stop), (full_start <= low) & (high <= full_stop)

    def _scanned(self, mask: Mask) -> tuple[Tensor, Tensor]:
        rows, width = self._tiling.tile
        bounds = RowBounds(scan=True)
        (all_visible, ever), always = bounds.of(mask.keep), bounds.of(mask.full)[0]
        whole_tiles = any(expr.op.startswith("tile_") for expr in walk(all_visible, ever, always))
        per_tile = width * (rows if whole_tiles else 1)
        columns = min(ceil_div(self._keys, width), _MAX_COLUMNS, _MAX_SCANNED_AT_ONCE // per_tile)
        firsts = self._first_queries(max(8, min(_MAX_ROWS, _MAX_SCANNED // (self._heads * columns * per_tile))))
        visited, full = [], []
        for first, low in zip(firsts, self._first_keys(len(firsts), columns), strict=True):
            key = (low[:, None] + torch.arange(width, device=_CPU)).clamp(max=self._keys - 1).view(1, -1)
            query = (first + torch.arange(rows, device=_CPU)).clamp(max=self._queries - 1)[:, None]
            by_key = [self._value(x, first, query=query, key=key).expand_as(key) for x in (all_visible, ever, always)]
            anchored = mask.anchor is None or self._is_anchored(mask.anchor, first, query, (key * by_key[0]).max())
            visited.append(by_key[1].reshape(-1, width).any(1) | (not anchored))
            full.append(by_key[2].reshape(-1, width).all(1))
        return torch.stack(visited), torch.stack(full)

    def _is_anchored(self, anchor: Expr, first: Tensor, query: Tensor, common: Tensor) -> bool:
        """Whether each query keeps a key that all keep, or one on either diagonal."""
        tried = torch.cat([common.expand_as(query), query, query + self._keys - self._queries], 1)
        holds = self._value(anchor, first, query=query, key=tried.clamp(0, self._keys - 1))
        return bool(holds.expand_as(tried).any(1).all())
