"""Prologues and epilogues, such as a rotary embedding or a gate, in a form whose loads can be vectorised."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..build import apply, linear, rewrite
from ..expr import Expr, const, find, index
from ..recursion import recursive

_NARROWEST = 8  # 16 bytes of a 16-bit type
_NARROWEST_BLOCK = 64  # that shares a scale


@functools.lru_cache(maxsize=1024)
def pieces(row: Expr, size: int) -> tuple[Expr, ...] | None:
    """The row cut into equal pieces of a power-of-two width, within each of which every load is contiguous.

    A rotary embedding swaps the halves of a head, so it has two. None where no such cut exists.
    """
    width = size & -size
    while width >= _NARROWEST:
        found = tuple(_piece(row, start, width) for start in range(0, size, width))
        if all(map(reads_adjacent_features, found)):
            return found
        width //= 2
    return None


@recursive
def as_stored(row: Expr) -> tuple[Expr, Expr] | None:
    """The row as `load * scale`, with a contiguous load. Only a quantized row may have a scale, one for the row."""
    if row.op == "load":
        return (row, const(1.0)) if "feature" in row.reads and reads_adjacent_features(row) else None
    found = None
    if row.op == "cast" and row.dtype.is_float:
        found = as_stored(row.args[0])
    elif row.op in ("mul", "div", "div_rn"):
        for quantized, factor in (row.args, row.args[::-1])[: 1 + (row.op == "mul")]:
            if "feature" not in factor.reads and (inner := as_stored(quantized)):
                found = inner[0], apply(row.op, inner[1], factor)
    return found if found and found[0].dtype.is_byte else None


def aligned_load(row: Expr | None) -> Expr | None:
    """The load of a row that is `as_stored`, if it starts a multiple of eight elements into its tensor's last axis."""
    stored = row and as_stored(row)
    return stored[0] if stored and _is_aligned(stored[0]) else None


class ScaledBlocks(NamedTuple):
    load: Expr  # of the whole row, as `aligned_load` gives one
    scales: tuple[Expr, ...]  # for equal blocks of its features


@functools.lru_cache(maxsize=1024)
def as_scaled_blocks(row: Expr, size: int) -> ScaledBlocks | None:
    """A row that is `as_stored` in each block of 64 features or more, as DeepSeek's FP8 cache is in blocks of 128."""
    blocks = [as_stored(piece) for piece in pieces(row, size) or ()]
    if not blocks or size // len(blocks) < _NARROWEST_BLOCK:
        return None
    width, found = size // len(blocks), [block for block in blocks if block]
    for load in find(row, lambda expr: expr.op == "load" and "feature" in expr.reads and reads_adjacent_features(expr)):
        if _is_aligned(load) and [_piece(load, n, width) for n in range(0, size, width)] == [x for x, _ in found]:
            return ScaledBlocks(load, tuple(scale for _, scale in found))
    return None


def _is_aligned(load: Expr) -> bool:
    terms, start = linear(load.args[-1])
    offsets = (start, *(factor for atom, factor in terms.items() if atom.op != "feature"))
    return not any(offset % _NARROWEST for offset in offsets)


def _piece(row: Expr, start: int, width: int) -> Expr:
    return rewrite(row, lambda expr: apply("add", index("feature", width), start) if expr.op == "feature" else None)


def reads_adjacent_features(row: Expr) -> bool:
    for load in find(row, lambda expr: expr.op == "load" and "feature" in expr.reads):
        *outer, (innermost, _) = map(linear, load.args)
        steps = [(atom.op, factor) for atom, factor in innermost.items() if "feature" in atom.reads]
        if steps != [("feature", 1)] or any("feature" in atom.reads for terms, _ in outer for atom in terms):
            return False
    return True


def tile_loads(row: Expr) -> list[Expr]:
    """The simplest load of each tensor that varies with both the feature and the position, and so fills a tile."""
    loads = find(
        row, lambda expr: expr.op == "load" and "feature" in expr.reads and bool(expr.reads & {"query", "key"})
    )
    return list({load.slot: load for load in sorted(loads, key=lambda load: -len(repr(load)))}.values())
