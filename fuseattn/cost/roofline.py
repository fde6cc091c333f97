"""Predicts each plan's time and picks the least."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .candidates import candidates, shared_bytes
from .gpus import Gpu
from .problem import Plan, Problem, ceil_div, head_chunks, power_of_two

_LAUNCH_SECONDS = 2e-6
_MEMORY_LATENCY = 0.7e-6
_ATTAINED_BANDWIDTH = 0.92
_L2_SPEEDUP = 1.8  # over HBM


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    seconds: float
    hbm_bytes: int


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu, variant: str | None = None) -> Estimate:
    """The fastest plan, of the given variant if there is one."""
    plans = [plan for plan in candidates(problem, gpu) if variant in (None, plan.variant)]
    if variant is None:
        # With rows enough to fill the GPU, split-K has nothing to add. With too few for a tile, prefill wastes most.
        plans = [plan for plan in plans if plan.variant == "prefill" or _few_rows(problem, gpu)]
    if not plans:
        raise ValueError(f"no {variant or 'attention'} kernel fits the {gpu.shared_bytes} bytes of shared memory")
    return min((estimate(plan, problem, gpu) for plan in plans), key=lambda found: found.seconds)


def _few_rows(problem: Problem, gpu: Gpu) -> bool:
    tiles = problem.heads * problem.group * ceil_div(problem.queries, 64)
    return problem.queries <= 32 or (2 * tiles <= gpu.multiprocessors and problem.keys >= 4 * problem.queries)


def estimate(plan: Plan, problem: Problem, gpu: Gpu) -> Estimate:
    row_tiles = problem.heads * (problem.group // plan.packed) * ceil_div(problem.queries * plan.packed, plan.rows)
    programs = row_tiles * plan.splits
    key_tiles = ceil_div(problem.keys, plan.keys)
    if problem.density < 1:  # a mask's edge crosses tiles, the more so the taller they are
        key_tiles = min(key_tiles, round(key_tiles * problem.density + plan.rows / plan.packed / plan.keys / 2) or 1)
    steps = ceil_div(key_tiles, plan.splits)
    resident = _resident_programs(plan, problem, gpu)
    running = min(programs, resident * gpu.multiprocessors)

    # Arithmetic: the busiest multiprocessor sets the time. Unequal rows smooth the last wave out.
    waves = ceil_div(programs, gpu.multiprocessors) if problem.density == 1 else max(1, programs / gpu.multiprocessors)
    arithmetic = waves * (steps + 0.5) * _step_seconds(plan, problem, gpu)

    # Memory: what misses the L2 cache, at the rate that the loads in flight can sustain.
    tile_bytes = plan.keys * (problem.key_size + problem.value_size) * problem.itemsize
    partial_bytes = programs * plan.rows * problem.value_size * 4 if plan.splits > 1 else 0
    hbm_bytes = problem.query_bytes + _key_traffic(plan, problem, gpu)
    hbm_bytes += 2 * partial_bytes if partial_bytes > gpu.l2_bytes // 2 else 0
    bandwidth = gpu.bandwidth * _ATTAINED_BANDWIDTH
    streamed = programs * steps * tile_bytes
    in_flight = tile_bytes * (plan.stages - (plan.kernel != "hopper"))
    latency_bound = ceil_div(programs, running) * (steps * tile_bytes / in_flight + 1) * _MEMORY_LATENCY
    memory = max(hbm_bytes / bandwidth, streamed / (bandwidth * _L2_SPEEDUP), latency_bound)

    seconds = _LAUNCH_SECONDS + max(arithmetic, memory) + 0.05 * min(arithmetic, memory)
    if plan.splits > 1:
        seconds += _LAUNCH_SECONDS + 2 * partial_bytes / (bandwidth * _L2_SPEEDUP)
    return Estimate(plan, seconds, hbm_bytes)


def _key_traffic(plan: Plan, problem: Problem, gpu: Gpu) -> int:
    """Keys are read once if they stay in the L2 cache, and otherwise once by each wave that passes over them."""
    if problem.key_bytes // problem.heads <= gpu.l2_bytes // 2:
        return problem.key_bytes
    passes = ceil_div(problem.group * problem.queries, plan.rows * gpu.multiprocessors)
    return round(problem.key_bytes * max(1, passes * problem.density))


def _resident_programs(plan: Plan, problem: Problem, gpu: Gpu) -> int:
    if plan.kernel == "hopper":
        return 1
    threads = 32 * plan.warps
    registers = min(255, 64 + plan.rows * (power_of_two(problem.value_size) + 2 * plan.keys) // threads)
    return max(1, min(gpu.shared_bytes // shared_bytes(plan, problem), 65536 // (threads * registers)))


def _step_seconds(plan: Plan, problem: Problem, gpu: Gpu) -> float:
    """One multiprocessor's time for one tile of scores."""
    scores = plan.rows * plan.keys
    if plan.kernel == "hopper":
        width = sum(head_chunks(problem.key_size)) + sum(head_chunks(problem.value_size))
    else:
        width = power_of_two(problem.key_size) + power_of_two(problem.value_size)
    rate = gpu.half_flops if problem.itemsize == 2 else gpu.single_flops / 2
    matmuls = 2 * scores * width / (rate / gpu.multiprocessors)
    # The softmax costs about as many issue slots as 24 FLOPs a score, and each step some more for each row.
    softmax = (scores * (22 + 2 * problem.score_operations) + plan.rows * 4 * problem.value_size + 2**15) / (
        gpu.single_flops / gpu.multiprocessors
    )
    if plan.kernel == "hopper":
        hidden = 0.75 if plan.warps == 8 else 0.9  # a third warpgroup hides more of the softmax behind the matmuls
        return (matmuls + softmax - hidden * min(matmuls, softmax)) / 0.9
    return matmuls / (0.9 if plan.rows >= 64 else 0.5) + softmax
