"""A configuration of the latent kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ....cost.gpus import Gpu
from ....cost.limits import RESERVED_BYTES
from ....cost.problem import Problem, power_of_two
from ...portable.decode.config import DecodeConfig

_ATTAINED_FLOPS = {"tma": 0.74, "copy": 0.65, "widen": 0.47}  # by the loader of V


def latent_widths(key_size: int, value_size: int) -> tuple[int, int]:
    """What the kernel pads K and V to."""
    return power_of_two(key_size, 64), power_of_two(value_size, 128)


class Registers(NamedTuple):
    """Of each thread. The leader has what the others leave."""

    at_launch: int
    follower: int
    loaders: tuple[int, ...]


@dataclass(frozen=True)
class LatentConfig(DecodeConfig):
    key_loader: str = "tma"  # see `LatentTiles`
    value_loader: str = "tma"

    @property
    def gathers(self) -> bool:
        return {self.key_loader, self.value_loader} != {"tma"}

    @property
    def widens(self) -> bool:
        return "widen" in (self.key_loader, self.value_loader)

    @property
    def registers(self) -> Registers:
        if self.widens:
            return Registers(at_launch=128, follower=160, loaders=(72, 72))
        if self.gathers:
            return Registers(at_launch=128, follower=168, loaders=(56, 48))
        return Registers(at_launch=168, follower=208, loaders=(48,))

    def shared_bytes(self, problem: Problem) -> int:
        widths = sum(latent_widths(problem.key_size, problem.value_size))
        return 2 * ((self.rows + self.stages * self.keys) * widths + self.rows * self.keys) + RESERVED_BYTES

    def step_seconds(self, problem: Problem, gpu: Gpu) -> float:
        rate = gpu.half_flops * _ATTAINED_FLOPS[self.value_loader]
        return self.step_flops(problem) / rate * gpu.multiprocessors

    def occupancy(self, problem: Problem, gpu: Gpu) -> int:
        return 1
