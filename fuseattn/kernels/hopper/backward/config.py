"""A configuration of the Hopper backward kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ....cost.problem import power_of_two
from ...backward.config import BackwardConfig
from ..forward.config import head_chunks


@dataclass(frozen=True)
class HopperBackwardConfig(BackwardConfig):
    key_stages: int = 1
    staged_stages: int = 0  # of a bias or mask
    adds_by_tma: bool = False  # to `dq_accum`. Straight from the registers is a little slower, but needs no buffer
    store_bytes: int = 128  # of each row of the buffer through which a warpgroup stores its results

    follows_routes: ClassVar[bool] = True


def hopper_widths(key_size: int, value_size: int) -> tuple[int, int]:
    """What the kernel pads the gradients of K and of V to."""
    width = power_of_two(max(key_size, value_size), 64)
    return width, min(width, power_of_two(value_size, 128))


def hopper_chunks(key_size: int, value_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How it holds and multiplies them: a head of 72 as 64 + 16. There, each warpgroup takes one chunk of dQ."""
    width, value_width = hopper_widths(key_size, value_size)
    if width != 128:
        return (width,), (value_width,)
    return head_chunks(max(key_size, 65)), head_chunks(max(value_size, 64))
