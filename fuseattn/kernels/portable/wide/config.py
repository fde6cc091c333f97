"""The tiles of the kernels for wide heads, and the items that each of their launches takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ....cost.gpus import Gpu
from ....cost.limits import RESERVED_BYTES, fits_shared_memory
from ....cost.problem import Problem, ceil_div
from ...backward.config import SCHEDULE_TILE, BackwardConfig

_STORED_BYTES = 2**28  # of weights at once, unless fewer items would not fill the GPU
_MOST_ITEMS = 2**15  # which the second axis of a grid can count
LANES = 32  # programs that share an item's steps


class Matmul(NamedTuple):
    """The tile of one program."""

    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns >= 128 * 128 else 4

    def fits(self, problem: Problem, gpu: Gpu) -> bool:
        """Full float32 also has its pieces, which take six bytes for each element."""
        elements = self.depth * (self.rows + self.columns)
        shared = elements * (self.stages * problem.itemsize + 6 * (problem.itemsize == 4 and not problem.tf32))
        return fits_shared_memory(shared + self.stages * self.rows * 4 + RESERVED_BYTES, gpu)


@dataclass(frozen=True)
class WideConfig:
    scores: Matmul  # queries by keys
    values: Matmul  # queries by features


@dataclass(frozen=True, kw_only=True)
class WideBackwardConfig(BackwardConfig):
    scores: Matmul
    products: Matmul


def launches(problem: Problem, rows: int, matrices: int, programs_each: int, gpu: Gpu) -> list[range]:
    """The items of each: whole heads of K, or a part of one. An item gives its second kernel `programs_each`."""
    each_head = problem.group * ceil_div(problem.queries, rows)
    item_bytes = matrices * rows * padded_keys(problem) * problem.itemsize
    most = min(max(_STORED_BYTES // item_bytes, gpu.multiprocessors // programs_each, 1), _MOST_ITEMS)
    if each_head <= most:
        return [
            range(heads.start * each_head, heads.stop * each_head)
            for heads in _parts(0, problem.heads, most // each_head)
        ]
    return [part for head in range(problem.heads) for part in _parts(head * each_head, each_head, most)]


def _parts(first: int, count: int, most: int) -> list[range]:
    """As few as will do, and about equal."""
    size = ceil_div(count, ceil_div(count, most))
    return [range(first + start, first + min(start + size, count)) for start in range(0, count, size)]


def padded_keys(problem: Problem) -> int:
    """A schedule's last tile is visited whole."""
    tile = max(SCHEDULE_TILE, problem.schedule_tile[1] if problem.schedule_tile else 0)
    return ceil_div(problem.keys, tile) * tile
