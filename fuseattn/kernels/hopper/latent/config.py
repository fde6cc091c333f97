"""A configuration of the latent kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ....cost.gpus import Gpu
from ....cost.limits import RESERVED_BYTES
from ....cost.problem import Problem, power_of_two
from ...portable.decode.config import DecodeConfig

_ATTAINED_FLOPS = 0.65


def latent_widths(key_size: int, value_size: int) -> tuple[int, int]:
    """What the kernel pads K and V to."""
    return power_of_two(key_size, 64), power_of_two(value_size, 128)


@dataclass(frozen=True)
class LatentConfig(DecodeConfig):
    loader: str = "tma"  # or "copy", from a paged cache

    def shared_bytes(self, problem: Problem) -> int:
        widths = sum(latent_widths(problem.key_size, problem.value_size))
        return 2 * ((self.rows + self.stages * self.keys) * widths + self.rows * self.keys) + RESERVED_BYTES

    def step_seconds(self, problem: Problem, gpu: Gpu) -> float:
        return self.step_flops(problem) / (gpu.half_flops * _ATTAINED_FLOPS) * gpu.multiprocessors

    def occupancy(self, problem: Problem, gpu: Gpu) -> int:
        return 1
