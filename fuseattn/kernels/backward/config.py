"""What the configurations of the backward families share, and the terms of their estimates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from ...cost.gpus import Gpu
from ...cost.problem import Problem, ceil_div, power_of_two
from ...cost.roofline import Estimate, Tile, peak_flops

SCHEDULE_TILE = 128  # queries and keys; every kernel's tiles divide it
RESERVED_BYTES = 1024  # of shared memory
_ITEM_STEPS = 2  # what it costs to load a tile of keys and to store its gradients


@dataclass(frozen=True)
class Tiling:
    """A program owns so many keys and steps through the queries, or the other way round."""

    owned: int
    step: int
    warps: int
    stages: int


@dataclass(frozen=True)
class BackwardConfig:
    dk_dv: Tiling
    dq: Tiling | None  # of the portable kernel for dQ. None where the kernel for dK and dV computes it too
    # A tile of keys is shared by this many programs, whose float32 results are then summed.
    group_splits: int = 1
    query_splits: int = 1
    dq_in_place: bool = False  # whether the kernel for dK and dV writes dQ itself, and not a float32 sum
    carries_dq: bool = False  # whether, for that, a program takes all of a head's tiles of keys in a row, skipping none
    pairs_tiles: bool = False  # whether a program takes a late tile of keys and an early one, which makes equal work

    follows_routes: ClassVar[bool] = False  # whether its schedule by keys is as in `route.py`

    @property
    def splits(self) -> int:
        return self.group_splits * self.query_splits


_Config = TypeVar("_Config", bound=BackwardConfig)


def with_splits(config: _Config, problem: Problem) -> Iterator[_Config]:
    """Heads whose masks differ cannot share a walk."""
    groups = [n for n in range(1, problem.group + 1) if problem.group % n == 0] if problem.packable else [problem.group]
    parts = [n for n in (1, 2, 4, 8, 16, 32) if n <= ceil_div(problem.queries, config.dk_dv.step)]
    return (replace(config, group_splits=g, query_splits=q) for q, g in itertools.product(parts, groups))


def row_width(problem: Problem) -> int:
    """Of K beside V, as the portable kernels pad them."""
    return power_of_two(problem.key_size) + power_of_two(problem.value_size)


def _busiest_steps(config: BackwardConfig, problem: Problem, gpu: Gpu, straggling: float) -> float:
    """Of one multiprocessor. With equal work, a last partial round costs as much as a full one."""
    tiling, owners = config.dk_dv, problem.heads * config.splits
    key_tiles = ceil_div(problem.keys, tiling.owned)
    steps = ceil_div(ceil_div(problem.queries, tiling.step), config.query_splits) * problem.group // config.group_splits
    if config.carries_dq:
        return ceil_div(owners, gpu.multiprocessors) * key_tiles * (steps + _ITEM_STEPS)
    if problem.density == 1 and not problem.masked_by_data:
        return ceil_div(owners * key_tiles, gpu.multiprocessors) * (steps + _ITEM_STEPS)
    edge = steps / key_tiles * problem.mask_edges / 2  # tiles under a mask's edges count in full
    mean = min(steps, steps * problem.density + edge) + _ITEM_STEPS
    if config.pairs_tiles:
        return ceil_div(owners * ceil_div(key_tiles, 2), gpu.multiprocessors) * 2 * mean
    # A band is as wide as this share of the queries. As many of its items are shorter than the rest, and level the end.
    band = 1 - math.sqrt(max(0, 1 - 2 * problem.density))
    longest = min(steps, steps * band + edge) + _ITEM_STEPS
    rounds = owners * key_tiles * mean / longest / gpu.multiprocessors
    late = max((math.ceil(rounds) - rounds) * (1 - band), straggling * min(rounds, 2))
    return max(1, rounds + late) * longest


def backward_estimate(
    config: BackwardConfig, problem: Problem, gpu: Gpu, attained_rate: float, passes: int = 1, straggling: float = 0
) -> Estimate:
    """The time is that of the kernel for dK and dV alone.

    `straggling` is the share that unequal items add to their last two rounds, as they wait for HBM.
    """
    tiling, busiest = config.dk_dv, _busiest_steps(config, problem, gpu, straggling)
    flops = 5 * tiling.owned * tiling.step * (problem.key_size + problem.value_size)
    step_seconds = flops * gpu.multiprocessors / (gpu.half_flops * attained_rate)
    summing = (_partial_bytes(config, problem) / gpu.bandwidth + 5e-6) * (config.splits > 1)
    return Estimate(
        "backward",
        seconds=busiest * step_seconds + summing,
        hbm_bytes=_hbm_bytes(config, problem, passes),
        peak_flops=peak_flops(problem, gpu),
        tile=Tile(tiling.step, tiling.owned),
        summary=f"tiles of {tiling.step} x {tiling.owned}",
        score_passes=2 if config.dq else 1,
    )


def _partial_bytes(config: BackwardConfig, problem: Problem) -> int:
    return 2 * config.splits * problem.key_bytes // problem.itemsize * 4 if config.splits > 1 else 0


def _hbm_bytes(config: BackwardConfig, problem: Problem, passes: int) -> int:
    """For the gradients of Q, K and V. What a kernel reads again is taken to come from the L2 cache."""
    rows = problem.heads * problem.group * problem.queries
    queries, results = (rows * size * problem.itemsize for size in (problem.key_size, problem.value_size))
    operands = queries + results + problem.key_bytes + 8 * rows
    row_stats = 2 * results + 24 * rows
    dk_dv = passes * operands + problem.key_bytes + _partial_bytes(config, problem)
    # A float32 sum is zeroed, read and written by the reductions, and read to be narrowed.
    dq = operands if config.dq else 4 * 4 * rows * problem.key_size
    return row_stats + dk_dv + dq * (not config.dq_in_place) + queries
