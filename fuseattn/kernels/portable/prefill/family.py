"""The portable prefill family: plain Triton, for any GPU and any narrow or latent head."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem, power_of_two
from ....cost.roofline import Estimate, roofline
from ...family import Family
from .config import PortableConfig
from .plan import launch_plan


def candidates(problem: Problem, gpu: Gpu) -> Iterator[PortableConfig]:
    width = power_of_two(problem.value_size)
    if problem.itemsize == 2:
        tiles = [(128, 64, 8 if width > 64 else 4), (64, 64, 4), (64, 32, 4)] if width <= 128 else [(64, 32, 8)]
    else:
        width = max(width, power_of_two(problem.key_size))  # Q's pieces pass through the registers too
        tiles = [(128, 64, 8), (64, 64, 4)] * (width <= 64) + [(128, 32, 8), (64, 32, 4)] * (width <= 128)
    # On Hopper this family takes only what the faster ones cannot, and its exact walk is the one that was measured.
    walks = (False, True) if problem.suits_lazy_walk and gpu.capability != (9, 0) else (False,)
    staged = [(*tile, stages) for tile in (*tiles, (32, 32, 4), (16, 16, 4)) for stages in (3, 2)]
    if gpu.multiplies_from_registers and (problem.itemsize, width, problem.score_loads) == (2, 128, 0):
        staged.append((128, 32, 4, 2))  # 32 queries for each warp, which fill its registers
    configs = (PortableConfig(*choice, lazy=lazy) for choice, lazy in itertools.product(staged, walks))
    return (config for config in configs if config.fits(problem, gpu) and not problem.is_wide)


def estimate(config: PortableConfig, problem: Problem, gpu: Gpu) -> Estimate:
    return replace(roofline(config.execution(problem, gpu), problem, gpu), has_plain_softmax=not config.lazy)


PORTABLE = Family("portable", "prefill", candidates, estimate, launch_plan)
