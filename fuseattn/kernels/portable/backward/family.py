"""The portable backward family: kernels in plain Triton, for any GPU and any narrow head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....cost.roofline import Estimate
from ...backward.config import backward_estimate, row_width, with_splits
from ...family import Family
from .config import PortableBackwardConfig, dk_dv_tiling, dq_tiling, joint_tiling
from .plan import launch_plan

_ATTAINED_RATE = 0.35
_HALF_CORRECTION, _TF32_CORRECTION, _SINGLE_CORRECTION = 1.4, 5.6, 8.7  # with the kernel for dQ


def candidates(problem: Problem, gpu: Gpu) -> Iterator[PortableBackwardConfig]:
    if joint := joint_tiling(problem, gpu):
        yield from with_splits(PortableBackwardConfig(joint, dq=None), problem)
    elif not problem.is_wide:
        tilings, passes = (dk_dv_tiling(problem, gpu), dq_tiling(problem, gpu)), 1 + (row_width(problem) > 256)
        yield from with_splits(PortableBackwardConfig(*tilings, passes=passes), problem)


def estimate(config: PortableBackwardConfig, problem: Problem, gpu: Gpu) -> Estimate:
    correction = _HALF_CORRECTION if problem.itemsize == 2 else _TF32_CORRECTION if problem.tf32 else _SINGLE_CORRECTION
    padding = row_width(problem) / (problem.key_size + problem.value_size)
    return replace(
        backward_estimate(config, problem, gpu, _ATTAINED_RATE, config.passes), correction=correction * padding
    )


# Its estimate leaves out the kernel for dQ, so it cannot be compared with another family's.
PORTABLE_BACKWARD = Family("portable", "backward", candidates, estimate, launch_plan, is_last_resort=True)
