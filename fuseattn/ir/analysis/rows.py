"""Prologues and epilogues, such as a rotary embedding or a gate, in a form whose loads can be vectorised."""

from __future__ import annotations

import functools

from ..build import apply, linear, rewrite
from ..expr import Expr, const, find, index
from ..recursion import recursive

_NARROWEST = 8  # 16 bytes of a 16-bit type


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
    if not (stored := row and as_stored(row)):
        return None
    terms, start = linear(stored[0].args[-1])
    offsets = (start, *(factor for atom, factor in terms.items() if atom.op != "feature"))
    return None if any(offset % _NARROWEST for offset in offsets) else stored[0]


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
