"""The Blackwell prefill family: 16-bit operands by TMA, from sm_100 on. An H100 runs it where it is forced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...cost.gpus import Gpu
from ...cost.limits import fits_schedule, fits_shared_memory
from ...cost.problem import Problem
from ...cost.roofline import Estimate, roofline
from ..family import Family
from .config import ROWS, TENSOR_MEMORY_COLUMNS, BlackwellConfig, has_tensor_memory
from .cost import execution
from .plan import launch_plan


def candidates(problem: Problem, gpu: Gpu) -> Iterator[BlackwellConfig]:
    is_fetched = problem.tma and not (problem.on_keys or problem.on_values or problem.latent)
    if gpu.capability < (9, 0) or problem.itemsize != 2 or problem.is_wide or not is_fetched:
        return
    choices = (128, 64), {False, problem.suits_lazy_walk}, {False, problem.has_softmax}
    depths = (3, 2) if gpu.capability == (9, 0) else (2,)  # ptxas 12.8 crashes on some loops of WGMMA in two stages
    for keys, lazy, polynomial in itertools.product(*choices):
        configs = (BlackwellConfig(keys, stages, lazy, polynomial, has_tensor_memory(gpu)) for stages in depths)
        yield from itertools.islice((config for config in configs if _fits(config, problem, gpu)), 1)


def _fits(config: BlackwellConfig, problem: Problem, gpu: Gpu) -> bool:
    if config.tensor_memory_columns(problem) > TENSOR_MEMORY_COLUMNS:
        return False
    return fits_shared_memory(config.shared_bytes(problem, gpu), gpu) and fits_schedule(problem, ROWS, config.keys)


def estimate(config: BlackwellConfig, problem: Problem, gpu: Gpu) -> Estimate:
    found = roofline(execution(config, problem, gpu), problem, gpu)
    return replace(found, has_plain_softmax=not (config.lazy or config.polynomial))


BLACKWELL = Family("blackwell", "prefill", candidates, estimate, launch_plan, stand_ins=((9, 0),))
