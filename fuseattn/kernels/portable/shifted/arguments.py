"""The arguments of the kernel for a relative shift. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

PERIOD = 8  # between the queries of a tile: 16 bytes of a 16-bit type


class Extents(NamedTuple):
    queries: Any
    keys: Any  # rows of K
    columns: Any  # of the result, a multiple of 16
    first: Any  # the key of the first query's first column


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    size: int  # features
    width: int  # the same, padded
    precision: str
