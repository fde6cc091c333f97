"""A configuration of the Hopper prefill kernel in FP8."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ....cost.problem import Problem, power_of_two
from ..forward.config import HopperConfig, Registers

FP8_TILE = 128  # rows and keys, and the block that shares a scale


def fp8_width(size: int) -> int:
    return power_of_two(size, 64)


@dataclass(frozen=True)
class Fp8Config(HopperConfig):
    itemsize: ClassVar[int] = 1

    def chunks(self, size: int) -> tuple[int, ...]:
        return (fp8_width(size),)

    def shared_bytes(self, problem: Problem) -> int:
        """It also holds the matrix that sums the weights, and the stored scales of K and V."""
        scaled = sum(bool(work and work.is_e4m3) for work in (problem.on_keys, problem.on_values))
        return super().shared_bytes(problem) + self.keys * (8 + (self.stages + 1) * 4 * scaled)

    def registers(self, value_size: int, holds_more: bool = False) -> Registers:
        return super().registers(value_size, holds_more=True)

    def may_overlap_items(self, problem: Problem) -> bool:
        return False
