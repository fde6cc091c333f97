"""A configuration of the Blackwell kernel, and the memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from ...cost.gpus import Gpu
from ...cost.limits import RESERVED_BYTES
from ...cost.problem import Problem, power_of_two

ROWS = 128  # the lanes of tensor memory
WARPS = 8  # with four, a row of 128 scores spills
TENSOR_MEMORY_COLUMNS = 512


def has_tensor_memory(gpu: Gpu) -> bool:
    """And `tcgen05`. The parts of capability 12 multiply in registers, as Ampere does."""
    return gpu.capability[0] in (10, 11)


@dataclass(frozen=True)
class BlackwellConfig:
    keys: int
    stages: int  # tiles of K and of V in flight
    lazy: bool  # whether the accumulator is rescaled only if a row needs it
    polynomial: bool  # whether a quarter of the exponentials come from a cubic
    specialised: bool  # whether the loads, the matmuls, the softmax and the rescaling have warps of their own

    def shared_bytes(self, problem: Problem, gpu: Gpu) -> int:
        key_width, value_width = power_of_two(problem.key_size), power_of_two(problem.value_size)
        queries = ROWS * key_width * (gpu.capability[0] < 12)  # or they stay in registers
        stages = self.stages + (self.lazy and not self.specialised)  # Triton keeps the first step's tiles apart
        # A tile that the score loads passes through on the way to its layout, or is fetched ahead.
        loaded = 4 * ROWS * self.keys * (min(problem.score_loads, 1) if self.specialised else problem.score_loads)
        return 2 * (queries + stages * self.keys * (key_width + value_width)) + loaded + 2 * RESERVED_BYTES

    def tensor_memory_columns(self, problem: Problem) -> int:
        """Of 32 bits: for two tiles of scores, one of 16-bit weights, and the accumulator."""
        return 2 * self.keys + self.keys // 2 + power_of_two(problem.value_size)
