"""The latent family: decode on sm_90 over a cache whose keys begin with their values, as DeepSeek's do."""

from __future__ import annotations

from collections.abc import Iterator

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ...family import Family
from ...portable.decode.config import with_splits
from ...portable.decode.family import estimate
from ..primitives.tma_plan import takes_hopper
from .config import LatentConfig, latent_widths
from .plan import launch_plan


def candidates(problem: Problem, gpu: Gpu) -> Iterator[LatentConfig]:
    works, sizes = (problem.on_keys, problem.on_values), (problem.key_size, problem.value_size)
    copies = all(work and work.aligned and work.loaded_bytes == 2 for work in works) and sizes == latent_widths(*sizes)
    if not (problem.latent and takes_hopper(problem, gpu) and (copies or not any(works))):
        return
    packed, loader = problem.group if problem.packable else 1, "copy" if copies else "tma"
    configs = (LatentConfig(64, 64, 8, stages, packed, loader=loader) for stages in (4, 2))
    if config := next((config for config in configs if config.fits(problem, gpu)), None):
        yield from with_splits(config, problem, gpu, resident=1)


LATENT: Family[LatentConfig] = Family("latent", "decode", candidates, estimate, launch_plan)
