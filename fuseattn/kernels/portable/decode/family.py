"""The decode family: split-K or stream-K in plain Triton, and a merge of the partial states."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem, power_of_two
from ....cost.roofline import Estimate, roofline
from ...family import Family
from .config import DecodeConfig, with_splits
from .plan import launch_plan


def candidates(problem: Problem, gpu: Gpu) -> Iterator[DecodeConfig]:
    width = power_of_two(max(problem.key_size, problem.value_size))
    most_rows = 64 if width * problem.itemsize <= 256 else 32 if width * problem.itemsize <= 512 else 16
    works = (problem.on_keys, problem.on_values)
    itemsize = max(work.loaded_bytes if work and work.stored else problem.itemsize for work in works)
    depths = (5, 3, 2) if any(work and work.gathers for work in works) else (3, 2)
    # Three stages of about 32 KiB keep HBM busy. Smaller tiles are for where those do not fit.
    most_keys = max(32 if problem.latent else 16, min(128, 2**14 // (width * itemsize)))
    tiles = [keys for keys in (most_keys, 64, 32, 16) if keys <= most_keys]
    warps = 8 if width > 512 else 4
    for packed in dict.fromkeys((problem.group if problem.packable else 1, 1)):
        rows = min(power_of_two(packed * problem.queries), most_rows)
        configs = (DecodeConfig(rows, keys, warps, stages, packed) for keys, stages in itertools.product(tiles, depths))
        if config := next((config for config in configs if config.fits(problem, gpu)), None):
            yield from with_splits(
                config, problem, gpu, resident=2
            )  # its loop over sequences has no registers for more


def estimate(config: DecodeConfig, problem: Problem, gpu: Gpu) -> Estimate:
    found = roofline(config.execution(problem, gpu), problem, gpu)
    if config.stream_k:
        return replace(found, summary=f"{found.summary}, stream-K over {config.stream_k} programs")
    return replace(found, summary=found.summary + f", keys split {config.splits} ways" * (config.splits > 1))


DECODE = Family("decode", "decode", candidates, estimate, launch_plan)
