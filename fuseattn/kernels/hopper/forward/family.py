"""The Hopper prefill family: a persistent, warp-specialised kernel for sm_90 and 16-bit operands."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from ....cost.gpus import Gpu
from ....cost.limits import fits_schedule, fits_shared_memory
from ....cost.problem import Problem, power_of_two
from ....cost.roofline import Estimate, Tile, roofline
from ...family import Family
from ..primitives.tma_plan import takes_hopper
from .config import REGISTERS, HopperConfig
from .cost import EXACT_FLOPS, LAZY_FLOPS, execution
from .plan import launch_plan

_Config = TypeVar("_Config", bound=HopperConfig)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[HopperConfig]:
    if not takes_hopper(problem, gpu) or problem.latent or (problem.on_queries and problem.on_queries.scattered):
        return
    for tiled in _gathering(problem) if problem.on_keys or problem.on_values else _fetching():
        yield from first_to_fit((config for config in tiled if _has_registers(config, problem)), problem, gpu)


def _fetching() -> Iterator[list[HopperConfig]]:
    """For each tile, its pipelines, best first."""
    for (warpgroups, resident), keys in itertools.product(REGISTERS, (128, 64)):
        if (resident, keys) == (2, 128):  # such programs start with 80 registers, and ptxas wants 90 for that matmul
            continue
        # Two warpgroups need their own overlap. More of them overlap each other, and registers are better spent else.
        overlaps = ("softmax",) if warpgroups * resident == 2 else ("first", "none")
        yield [
            HopperConfig(warpgroups, keys, resident, overlap, lazy) for lazy in (True, False) for overlap in overlaps
        ]


def _gathering(problem: Problem) -> Iterator[list[HopperConfig]]:
    """The loader copies the rows of a 16-bit cache, or widens those of an 8-bit one in its registers."""
    if any(size != power_of_two(size, 64) for size in (problem.key_size, problem.value_size)):
        return
    itemsizes = {work.loaded_bytes if work and work.aligned else None for work in (problem.on_keys, problem.on_values)}
    if itemsizes not in ({1}, {2}):
        return
    loader, overlap = ("copy", "softmax") if itemsizes == {2} else ("compute", "first")
    for keys in (128, 64):
        yield [HopperConfig(2, keys, overlap=overlap, lazy=lazy, loader=loader) for lazy in (True, False)]


def _has_registers(config: HopperConfig, problem: Problem) -> bool:
    loaded = config.keys // 2 if problem.score_loads > bool(problem.staged_itemsize) else 8 * problem.score_loads
    fits = config.needed_registers(problem.value_size) + loaded <= config.registers(problem.value_size).computing
    return fits and not (config.lazy and problem.exact_softmax)


def first_to_fit(pipelines: Iterable[_Config], problem: Problem, gpu: Gpu) -> Iterator[_Config]:
    """At most one: the first of these pipelines of one tile, with the best division of shared memory that fits."""
    divided = (config for pipeline in pipelines for config in _divisions(pipeline, problem))
    fitting = (config for config in divided if fits_shared_memory(config.shared_bytes(problem), gpu, config.resident))
    return (config for config in itertools.islice(fitting, 1) if fits_schedule(problem, config.rows, config.keys))


def _divisions(config: _Config, problem: Problem) -> Iterator[_Config]:
    staged_stages = (2, 1) if problem.staged_itemsize else (0,)
    for staged, q_stages, stages, columns in itertools.product(staged_stages, (2, 1), (3, 2), (256, 128, 64)):
        yield replace(
            config,
            stages=stages,
            q_stages=q_stages,
            staged_stages=staged,
            store_columns=columns,
            overlap_items=q_stages == 2 and config.may_overlap_items(problem),
        )


def estimate(config: HopperConfig, problem: Problem, gpu: Gpu) -> Estimate:
    run = execution(config, problem, gpu, EXACT_FLOPS if problem.has_softmax and not config.lazy else LAZY_FLOPS)
    return replace(roofline(run, problem, gpu), tile=Tile(config.rows, config.keys), sets_schedule_tile=True)


HOPPER = Family("hopper", "prefill", candidates, estimate, launch_plan)
