"""A configuration of the Hopper prefill kernel, with the registers and the shared memory that it takes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ....cost.limits import RESERVED_BYTES
from ....cost.problem import Problem, power_of_two
from ...codegen.source import MAX_KEY_VECTORS


class Registers(NamedTuple):
    """Of each thread."""

    computing: int
    loading: int


# By the warpgroups that compute, and the programs on each multiprocessor.
REGISTERS = {(2, 1): Registers(232, 40), (3, 1): Registers(160, 32), (2, 2): Registers(104, 32)}
_WITH_A_COMPUTING_LOADER, _WITH_A_LEAN_LOADER = Registers(200, 104), Registers(240, 24)
_WITH_A_ROOMY_LOADER = Registers(152, 56)


def head_chunks(size: int) -> tuple[int, ...]:
    """A head size as the one or two powers of two, 16 or more, that cover it most closely."""
    whole = power_of_two(size)
    rest = power_of_two(size - whole // 2)
    return (whole // 2, rest) if rest < whole // 2 else (whole,)


@dataclass(frozen=True)
class HopperConfig:
    warpgroups: int  # that compute, each on 64 queries
    keys: int  # in a step
    resident: int = 1  # programs on each multiprocessor
    overlap: str = "softmax"  # what runs beside a warpgroup's second matmul: "softmax", the "first" matmul or "none"
    lazy: bool = False  # whether the softmax seeks a new maximum only when its weights grow too large
    loader: str = "tma"  # of K and V. For a cache, a warpgroup may instead "copy" or "compute" their rows
    # How shared memory is divided:
    stages: int = 2  # of K and V
    q_stages: int = 1
    staged_stages: int = 0  # of a bias or mask
    store_columns: int = 256  # of the buffer from which the result is stored
    overlap_items: bool = False  # whether the last step of an item overlaps the first of the next

    itemsize: ClassVar[int] = 2  # of the operands in shared memory

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def spanned_queries(self, packed: int) -> float:
        """Of a mean item, if so many heads are packed."""
        return 64 * (1 + (self.warpgroups - math.gcd(self.warpgroups, packed)) / packed)

    def chunks(self, size: int) -> tuple[int, ...]:
        """How the kernel holds a head."""
        return head_chunks(size)

    def shared_bytes(self, problem: Problem) -> int:
        key_width, value_chunks = sum(self.chunks(problem.key_size)), self.chunks(problem.value_size)
        stored = self.rows * sum(min(chunk, self.store_columns) for chunk in value_chunks)
        operands = self.rows * self.q_stages * key_width + self.stages * self.keys * (key_width + sum(value_chunks))
        staged = self.staged_stages * self.rows * self.keys * problem.staged_itemsize
        vectors = (self.stages + 1) * self.keys * 8 * min(problem.key_vectors, MAX_KEY_VECTORS)
        return self.itemsize * operands + 2 * stored + staged + vectors + RESERVED_BYTES

    def needed_registers(self, value_size: int) -> int:
        """A thread holds the result and a tile of scores, and for some overlaps the last weights and the new."""
        weights = {"softmax": 1 + self.lazy, "first": 1, "none": int(self.lazy)}[self.overlap]
        return sum(head_chunks(value_size)) // 2 + self.keys // 2 + weights * self.keys // 4 + 28

    def is_crowded(self, value_size: int) -> bool:
        return self.needed_registers(value_size) >= 220

    def registers(self, value_size: int, holds_more: bool = False) -> Registers:
        """The loader gives some up where the others would else spill, and takes some that they can spare."""
        if self.loader == "compute":
            return _WITH_A_COMPUTING_LOADER
        if self.loader == "tma" and (self.overlap_items or holds_more) and self.is_crowded(value_size):
            return _WITH_A_LEAN_LOADER
        if self.warpgroups == 3 and self.needed_registers(value_size) <= 120:
            return _WITH_A_ROOMY_LOADER
        return REGISTERS[self.warpgroups, self.resident]

    def may_overlap_items(self, problem: Problem) -> bool:
        is_roomy = problem.value_size <= 128 and not (problem.key_loads and self.is_crowded(problem.value_size))
        return is_roomy and self.overlap == "softmax" and self.loader == "tma"
