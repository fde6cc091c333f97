"""Predicts each plan's time and picks the least.

The constants are shares of a GPU's nominal rates, fitted to timings on an H100.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .candidates import candidates, shared_bytes
from .gpus import Gpu
from .problem import Plan, Problem, RowWork, ceil_div, head_chunks, power_of_two

_LAUNCH_SECONDS = 2e-6
_MEMORY_LATENCY = 0.7e-6
_ATTAINED_BANDWIDTH = 0.92
_ATTAINED_FLOPS = 0.92
_L2_SPEEDUP = 1.8  # over HBM
_ASSUMED_DENSITY = 0.5  # of a mask that depends on data, though one row may still visit every key


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    seconds: float
    hbm_bytes: int


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu, variant: str | None = None) -> Estimate:
    """The fastest plan, of the given variant if there is one."""
    if not (found := ranked(problem, gpu, variant)):
        raise ValueError(f"no {variant or 'attention'} kernel fits in {gpu.shared_bytes} bytes of shared memory")
    return found[0]


def ranked(problem: Problem, gpu: Gpu, variant: str | None = None) -> list[Estimate]:
    """Every plan that is worth a thought, fastest first."""
    wanted = {variant} if variant else {"prefill", "decode"} if _few_rows(problem, gpu) else {"prefill"}
    plans = [plan for plan in candidates(problem, gpu) if plan.variant in wanted]
    return sorted((estimate(plan, problem, gpu) for plan in plans), key=lambda found: found.seconds)


def _few_rows(problem: Problem, gpu: Gpu) -> bool:
    """Whether a head's queries leave a tile, or all tiles leave the GPU, mostly empty. Only then can split-K help."""
    tiles = problem.heads * problem.group * ceil_div(problem.queries, 64)
    return problem.queries <= 32 or (2 * tiles <= gpu.multiprocessors and problem.keys >= 4 * problem.queries)


def estimate(plan: Plan, problem: Problem, gpu: Gpu) -> Estimate:
    row_tiles = problem.heads * (problem.group // plan.packed) * ceil_div(problem.queries * plan.packed, plan.rows)
    programs = row_tiles * plan.splits
    longest = ceil_div(ceil_div(problem.keys, plan.keys), plan.splits)
    steps = float(longest)
    density = _ASSUMED_DENSITY if problem.masked_by_data else problem.density
    if density < 1:  # a mask's edge crosses tiles, the more so the larger they are
        visited = problem.keys * density + (min(plan.rows / plan.packed, problem.queries) + plan.keys) / 2
        steps = min(steps, max(1, visited / plan.keys / plan.splits))
    if not problem.masked_by_data:
        longest = min(longest, round(2 * steps))

    # The busiest multiprocessor sets the time. With equal programs, a last partial wave costs as much as a full one.
    waves = programs / gpu.multiprocessors if density < 1 else ceil_div(programs, gpu.multiprocessors)
    busiest = max(waves * (steps + (0.5 if plan.kernel == "hopper" else 1)), longest + 1)
    arithmetic = busiest * _step_seconds(plan, problem, gpu)
    for work, size in ((problem.on_queries, problem.key_size), (problem.on_result, problem.value_size)):
        arithmetic += waves * (_row_seconds(work, plan.rows * size, gpu) + _MEMORY_LATENCY / 2) if work else 0

    bandwidth = gpu.bandwidth * _ATTAINED_BANDWIDTH
    tile_bytes = plan.keys * (problem.key_size + problem.value_size) * problem.itemsize
    partial_bytes = (
        programs * min(plan.rows, problem.queries * plan.packed) * problem.value_size * 4 * (plan.splits > 1)
    )
    key_bytes = _key_traffic(plan, problem, gpu)
    from_hbm = (problem.query_bytes + key_bytes * (density if plan.kernel == "decode" else 1)) / bandwidth
    from_l2 = busiest * tile_bytes / (bandwidth * _L2_SPEEDUP / gpu.multiprocessors)
    # With few programs resident, the loads in flight and their latency set the rate.
    rounds = max(1, programs / gpu.multiprocessors / _resident_programs(plan, problem, gpu))
    in_flight = plan.stages - (plan.kernel != "hopper")
    memory = max(from_hbm, from_l2, rounds * (steps / in_flight + 1) * _MEMORY_LATENCY)

    seconds = _LAUNCH_SECONDS + max(arithmetic, memory) + 0.02 * min(arithmetic, memory)
    if plan.splits > 1:
        seconds += _LAUNCH_SECONDS + 2 * partial_bytes / bandwidth
    spilled = 2 * partial_bytes if partial_bytes > gpu.l2_bytes // 2 else 0
    return Estimate(plan, seconds, problem.query_bytes + key_bytes + spilled)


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
    hopper = plan.kernel == "hopper"
    scores = plan.rows * plan.keys
    width = sum(sum(head_chunks(n)) if hopper else power_of_two(n) for n in (problem.key_size, problem.value_size))
    rate = gpu.half_flops * _ATTAINED_FLOPS if problem.itemsize == 2 else gpu.single_flops / 2
    matmuls = 2 * scores * width / (rate if plan.rows >= 64 else rate / 2)
    # The softmax takes the time of some 24 float32 FLOPs a score, and a step has a cost for each row besides.
    direct_loads = problem.score_loads - bool(plan.staged_stages)
    softmax = (
        scores * (22 + 2 * problem.score_operations + 8 * problem.score_loads + 8 * direct_loads) / gpu.single_flops
    )
    fixed = max(plan.rows, 32) * 900 / gpu.single_flops
    # The higher the power, the better the two overlap. A third warpgroup also fills the softmax's own stalls.
    power = 3 if hopper else 1.5
    softmax *= 0.8 if plan.lazy else 1
    softmax *= 0.8 if hopper and plan.warps == 12 else 1
    matmuls *= 1 if hopper else 1.6
    on_keys = _row_seconds(problem.on_keys, plan.keys * problem.key_size, gpu)
    on_values = _row_seconds(problem.on_values, plan.keys * problem.value_size, gpu)
    return ((matmuls**power + softmax**power) ** (1 / power) + fixed) * gpu.multiprocessors + on_keys + on_values


def _row_seconds(work: RowWork | None, elements: int, gpu: Gpu) -> float:
    """One multiprocessor's time for elementwise work on a tile. Its loads come from the L2 cache."""
    if work is None:
        return 0.0
    instructions = work.operations + work.loaded_bytes * (2 if work.scattered else 0.25)
    loads = work.loaded_bytes / (gpu.bandwidth * _L2_SPEEDUP)
    return elements * max(2 * instructions / gpu.single_flops, loads) * gpu.multiprocessors


def pays_to_absorb(with_it: Problem, without: Problem, stored_bytes: int, gpu: Gpu, variant: str | None) -> bool:
    """Whether elementwise work is faster inside the attention than in a kernel of its own that stores so many bytes."""
    apart = _LAUNCH_SECONDS + 2 * stored_bytes / (gpu.bandwidth * _ATTAINED_BANDWIDTH)
    return any(
        inside.seconds < choose(without, gpu, variant).seconds + apart for inside in ranked(with_it, gpu, variant)
    )
