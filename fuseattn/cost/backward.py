"""Chooses the backward kernels' tiles and splits, and counts their traffic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .gpus import Gpu
from .problem import Problem, ceil_div, power_of_two

SCHEDULE_TILE = 128  # queries and keys; every kernel's tiles divide it
_RESERVED_BYTES = 1024
_ATTAINED_RATE = {"hopper": 0.55, "portable": 0.35}
_STORED_BYTES = 16 * 1024  # through which the Hopper kernel stores its results
_WIDE_BYTES = 224 * 1024
_ITEM_STEPS = 2  # what it costs to load a tile of keys and to store its gradients


@dataclass(frozen=True)
class Tiling:
    """A program owns so many keys and steps through the queries, or the other way round."""

    owned: int
    step: int
    warps: int
    stages: int


@dataclass(frozen=True)
class BackwardPlan:
    kernel: str  # for dK and dV: "hopper" or "portable"
    by_key: Tiling
    by_query: Tiling | None  # the portable kernel for dQ. None where the Hopper kernel adds to dQ, in any order
    # A tile of keys is shared by this many programs, whose float32 results are then summed.
    group_splits: int = 1
    query_splits: int = 1
    passes: int = 1  # two where the portable kernel's registers cannot hold dK beside dV
    # Hopper only:
    key_stages: int = 1
    staged_stages: int = 0
    adds_by_tma: bool = False  # to dQ. Straight from the registers is a little slower, and needs no shared memory

    @property
    def splits(self) -> int:
        return self.group_splits * self.query_splits


@functools.lru_cache(maxsize=4096)
def choose_backward(problem: Problem, gpu: Gpu, deterministic: bool = False) -> BackwardPlan:
    by_query = _portable_tiling(problem, gpu, problem.queries, problem.keys)
    plan = next(_hopper(problem, gpu), None)
    if plan is None:
        plan = BackwardPlan("portable", _portable_tiling(problem, gpu, problem.keys, problem.queries), by_query)
        plan = replace(plan, passes=1 + (_row_width(problem) > 256))
    elif deterministic:
        plan = replace(plan, by_query=by_query)
    # Heads whose masks differ cannot share a walk.
    groups = [n for n in range(1, problem.group + 1) if problem.group % n == 0] if problem.packable else [problem.group]
    parts = [n for n in (1, 2, 4, 8, 16, 32) if n <= ceil_div(problem.queries, plan.by_key.step)]
    plans = (replace(plan, group_splits=g, query_splits=q) for q, g in itertools.product(parts, groups))
    return min(plans, key=lambda plan: _seconds(plan, problem, gpu))


def hopper_widths(key_size: int, value_size: int) -> tuple[int, int]:
    """What the Hopper kernel pads the heads of K and of V to."""
    width = power_of_two(max(key_size, value_size), 64)
    return width, min(width, power_of_two(value_size, 128))


def _hopper(problem: Problem, gpu: Gpu) -> Iterator[BackwardPlan]:
    width, _ = hopper_widths(problem.key_size, problem.value_size)
    if gpu.capability != (9, 0) or problem.itemsize != 2 or not problem.tma:
        return
    if problem.keys <= 64 or problem.queries <= 32:
        return
    if width > 128:  # a thread's registers hold dK or dV, but not both
        if _WIDE_BYTES + 4 * 2 * 64 * problem.row_words + _RESERVED_BYTES <= gpu.shared_bytes:
            yield BackwardPlan("hopper", Tiling(64, 64, 8, 2), None)
        return
    rows = 64 * 128 // width
    staged = (2, 1, 0) if problem.staged_itemsize else (0,)
    buffers = ((2, 2), (3, 1), (2, 1))
    for staged_stages, by_tma, (stages, key_stages) in itertools.product(staged, (True, False), buffers):
        operands = 4 * width * (128 * key_stages + stages * rows)
        exchanged = 2 * 2 * 128 * rows + _STORED_BYTES * (1 + by_tma)
        fetched = rows * (4 * stages * problem.row_words + staged_stages * 128 * problem.staged_itemsize)
        if operands + exchanged + fetched + _RESERVED_BYTES <= gpu.shared_bytes:
            plan = BackwardPlan("hopper", Tiling(128, rows, 8, stages), None)
            yield replace(plan, key_stages=key_stages, staged_stages=staged_stages, adds_by_tma=by_tma)


def learned_tiling(problem: Problem, square: bool, gpu: Gpu) -> Tiling:
    """For the kernel that gives the gradient of a load. It holds three or four tiles of scores in registers."""
    tiles = [(32, 32), (16, 16)]
    if problem.itemsize == 2:
        is_plain = problem.score_operations <= 2 and problem.score_loads == bool(problem.staged_itemsize)
        tiles = ([] if square else [(128, 128)] * is_plain + [(128, 64)]) + [(64, 64), *tiles]
    for (rows, keys), stages in itertools.product(tiles, (3, 2)):
        loaded = 4 * rows * keys * (problem.score_loads > 1)
        fits = stages * ((rows + keys) * _row_width(problem) * problem.itemsize + loaded + 16 * rows)
        if fits + 4 * _RESERVED_BYTES <= gpu.shared_bytes and rows <= power_of_two(problem.queries, 32):
            return Tiling(rows, keys, 8 if rows == 128 else 4, stages)
    return Tiling(16, 16, 4, 1)


def _row_width(problem: Problem) -> int:
    return power_of_two(problem.key_size) + power_of_two(problem.value_size)


def _portable_tiling(problem: Problem, gpu: Gpu, owned_length: int, stepped_length: int) -> Tiling:
    widths = _row_width(problem)
    if problem.itemsize == 2:
        tiles = [(128, 64), (64, 64), (64, 32)] if widths <= 256 else [(128, 32), (64, 32)]
    else:
        tiles = [(64, 32)] if widths <= 128 else []
    for (owned, step), stages in itertools.product((*tiles, (32, 32), (16, 16)), (3, 2)):
        owned, step = min(owned, power_of_two(owned_length)), min(step, power_of_two(stepped_length))
        buffered = ((owned + stages * step) * widths + 2 * owned * step) * problem.itemsize
        if buffered + stages * owned * step * 4 * problem.score_loads + 2 * _RESERVED_BYTES <= gpu.shared_bytes:
            return Tiling(owned, step, 8 if owned * (widths + 2 * step) * problem.itemsize >= 2**16 else 4, stages)
    return Tiling(16, 16, 4, 1)


def _seconds(plan: BackwardPlan, problem: Problem, gpu: Gpu) -> float:
    """Of the kernel for dK and dV. The busiest multiprocessor sets the time."""
    tiling = plan.by_key
    items = problem.heads * ceil_div(problem.keys, tiling.owned) * plan.splits
    steps = ceil_div(ceil_div(problem.queries, tiling.step), plan.query_splits) * problem.group // plan.group_splits
    if problem.density < 1 or problem.masked_by_data:
        mean, longest = steps * problem.density + _ITEM_STEPS, steps * min(1, 2 * problem.density) + _ITEM_STEPS
        busiest = max(longest, items / gpu.multiprocessors * mean)
    else:
        busiest = ceil_div(items, gpu.multiprocessors) * (steps + _ITEM_STEPS)
    flops = 5 * tiling.owned * tiling.step * (problem.key_size + problem.value_size)
    step_seconds = flops * gpu.multiprocessors / (gpu.half_flops * _ATTAINED_RATE[plan.kernel])
    return busiest * step_seconds + (_partial_bytes(plan, problem) / gpu.bandwidth + 5e-6) * (plan.splits > 1)


def _partial_bytes(plan: BackwardPlan, problem: Problem) -> int:
    return 2 * plan.splits * problem.key_bytes // problem.itemsize * 4 if plan.splits > 1 else 0


def backward_bytes(plan: BackwardPlan, problem: Problem) -> int:
    """Across HBM, for the gradients of Q, K and V. What a kernel reads again is taken to come from the L2 cache."""
    rows = problem.heads * problem.group * problem.queries
    queries, results = (rows * size * problem.itemsize for size in (problem.key_size, problem.value_size))
    operands = queries + results + problem.key_bytes + 8 * rows
    prepared = 2 * results + 24 * rows
    by_key = plan.passes * operands + problem.key_bytes + _partial_bytes(plan, problem)
    # A float32 sum is zeroed, read and written by the reductions, and read to be narrowed.
    by_query = operands if plan.by_query else 4 * 4 * rows * problem.key_size
    return prepared + by_key + by_query + queries
