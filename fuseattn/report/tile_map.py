"""Which tiles of the score matrix a kernel visits, as far as that follows from the indices alone."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cost.problem import ceil_div
from ..ir.build import all_of, any_of
from ..ir.evaluate import Captured, evaluate
from ..ir.expr import FALSE, TRUE, Expr, walk
from ..ir.masks import Mask
from ..ir.tiles import RowBounds, key_ranges
from ..passes.torch_private import outside_modes

_CPU = torch.device("cpu")
_MAX_HEADS, _MAX_ROWS, _MAX_SCANNED = 16, 512, 2**26  # beyond these, an even sample stands for the whole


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


def share(tiling: Tiling, *kinds: Tile) -> float:
    tiles = tile_map(tiling)
    with outside_modes():
        return sum(int((tiles == kind).sum()) for kind in kinds) / tiles.numel()


@functools.lru_cache(maxsize=64)
def tile_map(tiling: Tiling) -> Tensor:
    """A `Tile` for each head that differs, tile of queries and tile of keys."""
    mask, axes = tiling.mask, ("batch", "head", "group")
    known = Mask(_relaxed(mask.keep, TRUE), _relaxed(mask.full, FALSE), None if _by_data(mask.anchor) else mask.anchor)
    read = {name for root in known.roots for name in root.reads}
    extents = [size if axis in read else 1 for axis, size in zip(axes, tiling.sizes, strict=False)]
    with outside_modes():
        heads = _sample(math.prod(extents), _MAX_HEADS)
        places = zip(*torch.unravel_index(heads, extents), strict=True)
        tiles = torch.stack([_Head(tiling, dict(zip(axes, at, strict=True)), len(heads)).tiles(known) for at in places])
        if _by_data(mask.keep):
            tiles[tiles == Tile.PARTIAL] = Tile.BY_DATA
        if _by_data(mask.anchor):
            tiles[tiles == Tile.SKIPPED] = Tile.SKIPPED_IF_ANCHORED
        return tiles


def _by_data(condition: Expr | None) -> bool:
    return condition is not None and "load" in condition.reads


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

    def _value(self, expr: Expr, first: Tensor, **leaves: Tensor) -> Tensor:
        last = (first + self._tiling.tile[0]).clamp(max=self._queries) - 1
        leaves |= self._leaves | {"first_query": first, "last_query": last}
        return evaluate(expr, leaves, Captured(scalars=self._tiling.scalars), _CPU)

    def _in_closed_form(self, mask: Mask) -> tuple[Tensor, Tensor]:
        first, ranges = self._first_queries(_MAX_ROWS)[:, None], key_ranges(mask)
        start, stop, full_start, full_stop = (self._value(end, first) for end in (*ranges.visit, *ranges.full))
        low = torch.arange(0, self._keys, self._tiling.tile[1], device=_CPU).expand(len(first), -1)
        high = (low + self._tiling.tile[1]).clamp(max=self._keys)
        return (start < high) & (low < stop), (full_start <= low) & (high <= full_stop)

    def _scanned(self, mask: Mask) -> tuple[Tensor, Tensor]:
        rows, width = self._tiling.tile
        bounds = RowBounds(scan=True)
        (kept, ever), always = bounds.of(mask.keep), bounds.of(mask.full)[0]
        whole_tiles = any(expr.op.startswith("tile_") for expr in walk(kept, ever, always))
        affordable = _MAX_SCANNED // (self._heads * self._keys * (rows if whole_tiles else 1))
        key = torch.arange(ceil_div(self._keys, width) * width, device=_CPU).clamp(max=self._keys - 1)[None]
        visited, full = [], []
        for first in self._first_queries(max(8, min(_MAX_ROWS, affordable))):
            query = (first + torch.arange(rows, device=_CPU)).clamp(max=self._queries - 1)[:, None]
            by_key = [self._value(x, first, query=query, key=key).expand_as(key) for x in (kept, ever, always)]
            anchored = mask.anchor is None or self._is_anchored(mask.anchor, first, query, (key * by_key[0]).max())
            visited.append(by_key[1].reshape(-1, width).any(1) | (not anchored))
            full.append(by_key[2].reshape(-1, width).all(1))
        return torch.stack(visited), torch.stack(full)

    def _is_anchored(self, anchor: Expr, first: Tensor, query: Tensor, common: Tensor) -> bool:
        """Whether each query keeps a key that all keep, or one on either diagonal."""
        tried = torch.cat([common.expand_as(query), query, query + self._keys - self._queries], 1)
        holds = self._value(anchor, first, query=query, key=tried.clamp(0, self._keys - 1))
        return bool(holds.expand_as(tried).any(1).all())
