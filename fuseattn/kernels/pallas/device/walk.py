"""Which tiles a kernel visits. XLA lists them, and scalar prefetch lets the pipeline fetch only those.

A *line* is a tile of queries, or in the kernel for dK and dV a tile of keys. Its row of the table holds a count, and
then `2 * tile + is_masked` for each tile that it visits. The last of them fills the rest of the row, since the
pipeline fetches nothing for a step whose blocks are those of the step before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ....cost.problem import ceil_div
from ....ir.analysis.masks import Mask
from ....ir.analysis.tiles import key_ranges
from ....ir.expr import TRUE, Expr
from ..tiling import Tiling
from .evaluate import Scope

_MOST_ENTRIES = 2**17  # half of the scalar memory


class Classes(NamedTuple):
    """Shaped (batch, head, group, tile of queries, tile of keys), with size one along an axis that the mask ignores."""

    visited: Array
    masked: Array


class Visit(NamedTuple):
    tile: Array
    is_active: Array | bool  # if not, the line has ended
    is_masked: Array | bool


@dataclass(frozen=True)
class Walk:
    table: Array  # flat, because scalar memory pads the last axes
    shape: tuple[int, ...] | None  # (batch, head, group, line). None if there is no list, and all tiles are visited
    tiles: int  # along a line
    splits: int
    steps: Array | int  # of the longest line's longest split
    has_mask: bool

    def visit(self, table: Any, line: Sequence[Array], step: Array, split: Array | int = 0) -> Visit:
        """`table` is the kernel's reference to it, and `line` a position in its `shape`."""
        if self.shape is None:
            tile = split * self.steps + step
            is_active = True if self.tiles % self.splits == 0 else tile < self.tiles
            return Visit(jnp.minimum(tile, self.tiles - 1), is_active, self.has_mask)
        strides = (math.prod(self.shape[axis + 1 :]) * (self.tiles + 1) for axis in range(4))
        start = sum(at * stride for at, stride, size in zip(line, strides, self.shape, strict=True) if size > 1)
        count = table[start]
        share = lax.div(count + self.splits - 1, jnp.int32(self.splits))
        number = split * share + jnp.minimum(step, jnp.maximum(share - 1, 0))
        entry = table[start + 1 + jnp.minimum(number, self.tiles - 1)]
        return Visit(entry >> 1, (step < share) & (number < count), (entry & 1) == 1)


def walk_of(classes: Classes | None, mask: Mask, tiling: Tiling, by_keys: bool = False) -> Walk:
    tiles, splits = tiling.row_tiles if by_keys else tiling.key_tiles, tiling.config.splits
    if classes is None:
        return Walk(jnp.zeros(1, jnp.int32), None, tiles, splits, ceil_div(tiles, splits), mask.full is not TRUE)
    visited, masked = (x.mT if by_keys else x for x in classes)
    counts = visited.sum(-1, keepdims=True)
    order = jnp.argsort(~visited, axis=-1, stable=True)
    listed = jnp.take_along_axis(order, jnp.clip(jnp.arange(tiles), 0, jnp.maximum(counts - 1, 0)), -1)
    table = jnp.concatenate([counts, 2 * listed + jnp.take_along_axis(masked, listed, -1)], -1)
    steps = jnp.maximum(-(-counts.max() // splits), 1)  # a line with no tile still stores its result
    return Walk(table.astype(jnp.int32).ravel(), visited.shape[:4], tiles, splits, steps.astype(jnp.int32), True)


def classify(mask: Mask, tiling: Tiling, tensors: Sequence[Array]) -> Classes | None:
    """None where there is nothing to skip, or where not even one list for all heads would fit scalar memory."""
    sizes, is_packed = tiling.sizes, tiling.config.packed
    rows = sizes.query if is_packed else min(tiling.config.rows, sizes.query)
    lines = ceil_div(sizes.query, rows)
    entries = (lines + 1) * (tiling.key_tiles + 1)
    if mask.full is TRUE or lines * tiling.key_tiles == 1 or entries > _MOST_ENTRIES:
        return None
    is_closed = key_ranges(mask).tight and not any("load" in root.reads for root in mask.roots)
    found = (_in_closed_form if is_closed else _scanned)(mask, Scope.of_scores(sizes, tensors), rows, tiling)
    owners = sizes.read_by(*mask.roots)[:3]
    shared = (0, 1, 2) if math.prod(owners) * entries > _MOST_ENTRIES else (2,) if is_packed else ()
    return Classes(*(jnp.broadcast_to(x, (*owners, lines, tiling.key_tiles)).any(shared, keepdims=True) for x in found))


def _in_closed_form(mask: Mask, scope: Scope, rows: int, tiling: Tiling) -> Classes:
    queries, keys, ranges = tiling.sizes.query, tiling.sizes.key, key_ranges(mask)
    first = jnp.arange(0, queries, rows)[:, None]
    last = jnp.minimum(first + rows, queries) - 1
    scope = scope.given(first_query=first, last_query=last, queries=jnp.asarray(queries), keys=jnp.asarray(keys))
    start, stop, full_start, full_stop = map(scope, (*ranges.visit, *ranges.full))
    low = jnp.arange(0, keys, tiling.config.keys)
    high = jnp.minimum(low + tiling.config.keys, keys)
    return Classes((start < high) & (low < stop), (low < full_start) | (full_stop < high))


def _scanned(mask: Mask, scope: Scope, rows: int, tiling: Tiling) -> Classes:
    """Evaluates the mask for one tile of queries at a time."""
    queries, keys, width = tiling.sizes.query, tiling.sizes.key, tiling.config.keys

    def of_line(first: Array) -> Classes:
        block = scope.block(jnp.minimum(first, queries - rows), rows)  # the last one reaches back, to be as long

        def in_any_row(condition: Array) -> Array:
            return (condition & (block.leaves["query"] >= first)).any(3)

        def by_key(condition: Expr) -> Array:
            value = block(condition)
            return jnp.broadcast_to(value, (*value.shape[:4], keys))

        def in_each_tile(condition: Array) -> Array:
            padded = jnp.pad(in_any_row(condition), [(0, 0)] * 3 + [(0, -keys % width)])
            return padded.reshape(*padded.shape[:3], -1, width).any(-1)

        visited = in_each_tile(by_key(mask.keep))
        if mask.anchor is not None:  # under a finite mask, a row with no visible key averages them all
            visited |= in_any_row(~block(mask.anchor).any(4, keepdims=True))
        return Classes(visited, in_each_tile(~by_key(mask.full)))

    return Classes(*(jnp.moveaxis(x, 0, 3) for x in lax.map(of_line, jnp.arange(0, queries, rows))))
