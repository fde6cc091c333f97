"""The arguments of the kernels for wide heads. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backward.arguments import Heads


class Items(NamedTuple):
    """An item is a tile of one head's queries. A head of K has its items in a row, those of its last queries first."""

    heads: Any  # of K and V
    groups: Any
    query_tiles: Any
    columns: Any  # of the stored weights


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    needs_bounds_check: bool
    schedule_rows: int
    schedule_keys: int
    key_size: int
    value_size: int
    width: int  # features of the result for each program
    depth: int  # keys in each step of its matmul
    precision: str
    has_headroom: bool  # whether a weight may be far from one


@dataclass(frozen=True)
class BackwardTiles(Heads):
    owned: int  # the side of a tile of weights
    step: int  # the same, or the depth of a step in the matmuls that read the weights
    masks: bool
    width: int  # features of a gradient for each program
