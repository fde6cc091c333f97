"""The latent family: decode on sm_90 over a cache whose keys begin with their values, as DeepSeek's do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem, RowWork
from ...family import Family
from ...portable.decode.config import with_splits
from ...portable.decode.family import estimate
from ..primitives.tma_plan import takes_hopper
from .config import LatentConfig, latent_widths
from .plan import launch_plan


def _loader(work: RowWork | None, size: int, width: int) -> str | None:
    if work is None:
        return "tma"
    return {1: "widen", 2: "copy"}.get(work.stored_itemsize) if size == width else None


def candidates(problem: Problem, gpu: Gpu) -> Iterator[LatentConfig]:
    works, sizes = (problem.on_keys, problem.on_values), (problem.key_size, problem.value_size)
    on_keys, on_values = map(_loader, works, sizes, latent_widths(*sizes))
    if not (problem.latent and takes_hopper(problem, gpu) and on_keys and on_values):
        return
    packed = problem.group if problem.packable else 1
    config = LatentConfig(
        64, 64, 8, 4, packed, key_loader=on_keys, value_loader=on_values, lazy=not problem.exact_softmax
    )
    configs = config, replace(config, stages=2)
    if fitting := next((config for config in configs if config.fits(problem, gpu)), None):
        yield from with_splits(fitting, problem, gpu, resident=1)


LATENT: Family[LatentConfig] = Family("latent", "decode", candidates, estimate, launch_plan)
