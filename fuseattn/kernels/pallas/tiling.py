"""The sizes of a call, and their division into tiles. JAX compiles for each shape, so all of them are constants."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...cost.problem import ceil_div
from ...ir.expr import Expr
from .config import LANES, PallasConfig, round_up


class Sizes(NamedTuple):
    """The axes of the scores, by their names in a spec."""

    batch: int
    head: int
    group: int
    query: int
    key: int

    def read_by(self, *roots: Expr) -> Sizes:
        """With one for each axis that the expressions ignore."""
        reads = frozenset().union(*(root.reads for root in roots))
        return Sizes(*(size if axis in reads else 1 for axis, size in self._asdict().items()))


@dataclass(frozen=True)
class Tiling:
    sizes: Sizes
    config: PallasConfig

    @property
    def groups(self) -> int:
        """As the kernel sees them: packed heads are further rows of one."""
        return 1 if self.config.packed else self.sizes.group

    @property
    def rows(self) -> int:
        return self.sizes.query * self.sizes.group // self.groups

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self.config.rows)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.sizes.key, self.config.keys)

    def shape_of(self, expr: Expr) -> tuple[int, ...]:
        """Of the array that holds an expression for the kernel. What varies with no row or key fills one column."""
        batch, head, group, _, keys = self.sizes.read_by(expr)
        rows = self.rows if self.varies_by_row(expr) else 1 if "key" in expr.reads else self.config.rows
        return batch, head, 1 if self.config.packed else group, rows, keys

    def varies_by_row(self, expr: Expr) -> bool:
        return "query" in expr.reads or (self.config.packed and "group" in expr.reads)

    @property
    def windows(self) -> Windows:
        rows, keys = self.config.rows, self.config.keys
        spacing = math.gcd(rows, keys) if self.row_tiles > 1 else keys
        before = (self.row_tiles - 1) * rows // spacing
        return Windows(before + (self.key_tiles - 1) * keys // spacing + 1, before, spacing, round_up(rows, LANES))


class Windows(NamedTuple):
    """Of a function of `key - query`. Tiles on one diagonal share a window, which holds all their distances."""

    total: int
    before: int  # the number of those whose tiles lie below the main diagonal
    spacing: int  # from the distances of one to those of the next
    margin: int  # the entries before that of a tile's first query and first key
