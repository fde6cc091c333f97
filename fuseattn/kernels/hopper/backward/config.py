"""A configuration of the Hopper backward kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ....cost.problem import power_of_two
from ...backward.config import BackwardConfig


@dataclass(frozen=True)
class HopperBackwardConfig(BackwardConfig):
    key_stages: int = 1
    staged_stages: int = 0  # of a bias or mask
    adds_by_tma: bool = False  # to `dq_accum`. Straight from the registers is a little slower, but needs no buffer
    store_bytes: int = 128  # of each row of the buffer through which a warpgroup stores its results


def hopper_widths(key_size: int, value_size: int) -> tuple[int, int]:
    """What the kernel pads the heads of K and of V to."""
    width = power_of_two(max(key_size, value_size), 64)
    return width, min(width, power_of_two(value_size, 128))
