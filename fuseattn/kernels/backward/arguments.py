"""The arguments of the backward kernels. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

COUNTERS = 2  # int32 in `counters`, which `fuseattn_backward_row_stats` zeroes


class RowGrid(NamedTuple):
    """The shape of `row_stats`, which is (batch, head, group, statistic, padded query), and a kernel's tiles."""

    heads: Any  # of K and V
    groups: Any  # heads of Q for each of those
    padded_queries: Any  # a multiple of the schedule's tile
    stats: Any  # words of 32 bits for each query: see `row_stats.py`
    tiles: Any = None  # along the axis that a program owns, for the kernels of dK and dV, of dQ and of delta


class QueryShape(NamedTuple):
    """The last two sizes of dQ."""

    queries: Any
    features: Any


class RangeLists(NamedTuple):
    """The schedules of a mask whose ranges have a closed form. Each row of either takes a program."""

    by_query: Any
    by_key: Any
    classes: Any
    programs: Any
    heads: Any  # of K and V, or one if the mask ignores them
    groups: Any
    query_tiles: Any
    key_tiles: Any
    ascending: Any = None  # only if `by_key` holds routes: how many of the first go upwards. See `route.py`


class SplitGrid(NamedTuple):
    """The sizes of the parts that `fuseattn_backward_sum_splits` sums."""

    heads: Any  # of K and V
    tiles: Any  # of keys, one for each program
    splits: Any
    keys: Any
    key_size: Any
    value_size: Any


class LearnedWork(NamedTuple):
    """How `fuseattn_backward_learned` divides the gradient of a load. Along each axis, one of the two sizes is one."""

    read_batches: Any  # the axes that the load reads, which programs divide
    read_heads: Any
    read_groups: Any
    summed_batches: Any  # those that it ignores, which a program sums over
    summed_heads: Any
    summed_groups: Any
    lines: Any  # of tiles, in this launch
    splits: Any  # programs for each line


@dataclass(frozen=True)
class Heads:
    """The constants that every kernel which recomputes scores is compiled for."""

    needs_bounds_check: bool  # whether a tile can reach past the last query or key
    scheduled: bool  # whether a schedule lists the tiles to visit
    key_size: int  # features of K
    key_width: int  # the same, padded
    value_size: int
    value_width: int
    precision: str  # how float32 operands are multiplied: see `Call.precision`


@dataclass(frozen=True)
class Walks(Heads):
    """For a kernel that owns a tile of keys and steps through the queries, or the other way round."""

    owned: int  # rows of the tile that a program owns
    step: int  # rows of the other axis in each step
    masks: bool  # whether the score has a mask
    heads: int  # of a group, that one program takes
    query_splits: int  # programs that divide the steps of one tile of keys


@dataclass(frozen=True)
class LearnedTiles(Heads):
    rows: int  # queries in a tile
    keys: int
    line: str  # "matrix", "distance", "query" or "key": see `learned.py`
    stages: int
