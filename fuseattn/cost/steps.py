"""The time that one multiprocessor computes for: on a tile of scores, and besides on each tile of queries.

Work on the ordinary cores is counted in float32 FLOPs. The constants are fitted to timings on an H100.
"""

from __future__ import annotations

from .gpus import Gpu
from .problem import Plan, Problem, RowWork, head_chunks, power_of_two

MEMORY_LATENCY = 0.7e-6
L2_SPEEDUP = 1.8  # over HBM
C = {
    "exact": 36.17,
    "lazy": 24.27,
    "op": 9.57,
    "load": 9.56,
    "fixed": 1442.0,
    "exposed": 0.84,
    "exposed2": 0.3,
    "eff": 0.87,
    "share": 0.49,
    "fshare": 0.41,
    "item": 2.0,
    "item2": 1.8,
    "edge": 2.57,
    "masked": 66.42,
    "first": 0.0,
    "p": 4.45,
    "none": 1.66,
    "pw": 1.29,
    "two": 0.61,
}


def step_seconds(plan: Plan, problem: Problem, gpu: Gpu) -> float:
    if plan.kernel == "hopper":
        return _hopper_step(plan, problem, gpu) * gpu.multiprocessors
    scores = plan.rows * plan.keys
    width = power_of_two(problem.key_size) + power_of_two(problem.value_size)
    rate = gpu.half_flops * 0.575 if problem.itemsize == 2 else gpu.single_flops * 0.31
    matmuls = 2 * scores * width / (rate if plan.rows >= 64 else rate / 2)
    softmax = scores * (22 + 2 * problem.score_operations + 16 * problem.score_loads) / gpu.single_flops
    fixed = max(plan.rows, 32) * 900 / gpu.single_flops
    on_keys = _row_seconds(problem.on_keys, plan.keys * problem.key_size, gpu)
    on_values = _row_seconds(problem.on_values, plan.keys * problem.value_size, gpu)
    return (_overlapped(1.5, matmuls, softmax) + fixed) * gpu.multiprocessors + on_keys + on_values


def _hopper_step(plan: Plan, problem: Problem, gpu: Gpu, masked: bool = False) -> float:
    """The warpgroups share the tensor cores and the ordinary ones, and each must also get through its own chain."""
    scores = 64 * plan.keys
    width = sum(head_chunks(problem.key_size)) + sum(head_chunks(problem.value_size))
    matmuls = 2 * scores * width / (gpu.half_flops * C["eff"])
    direct_loads = problem.score_loads - bool(plan.staged_stages)
    flops = (
        (C["masked"] if masked else C["lazy"] if plan.lazy else C["exact"])
        + C["op"] * problem.score_operations
        + C["load"] * problem.score_loads
        + 8 * direct_loads
    )
    softmax, fixed = scores * flops / gpu.single_flops, 64 * C["fixed"] / gpu.single_flops
    chain = (
        softmax
        + fixed
        + matmuls
        * (C["exposed2"] if plan.overlap == "softmax" else C["exposed"] if plan.overlap == "first" else C["none"])
    )
    warpgroups = plan.warps // 4 * plan.resident
    shared = warpgroups * (softmax * C["share"] + fixed * C["fshare"])
    return _overlapped(C["p"], chain, warpgroups * matmuls, shared) / plan.resident


def item_seconds(plan: Plan, problem: Problem, gpu: Gpu) -> float:
    """To start on a tile of queries and to store its result."""
    if plan.kernel != "hopper":
        seconds = step_seconds(plan, problem, gpu)
    else:
        edges = (
            (plan.rows / plan.keys + C["edge"] * (plan.rows % plan.keys > 0))
            if problem.density < 1
            else 1
            if problem.keys % plan.keys
            else C["first"]
        )
        seconds = (
            (C["item2"] if plan.overlap_items else C["item"])
            * 1e-6
            * (problem.value_size / 128) ** C.get("pw", 0.5)
            * plan.rows
            / 128
            * (C.get("two", 1) if plan.resident == 2 else 1)
        )
        seconds += (
            edges
            * (_hopper_step(plan, problem, gpu, masked=True) - _hopper_step(plan, problem, gpu))
            * gpu.multiprocessors
        )
    for work, size in ((problem.on_queries, problem.key_size), (problem.on_result, problem.value_size)):
        seconds += _row_seconds(work, plan.rows * size, gpu) + MEMORY_LATENCY / 2 / plan.resident if work else 0
    return seconds


def _overlapped(power: float, *times: float) -> float:
    """Between the sum and the longest. The higher the power, the better they overlap."""
    return sum(time**power for time in times) ** (1 / power)


def _row_seconds(work: RowWork | None, elements: int, gpu: Gpu) -> float:
    """Elementwise work on a tile. Its loads come from the L2 cache."""
    if work is None:
        return 0.0
    instructions = work.operations + work.loaded_bytes * (2 if work.scattered else 0.25)
    loads = work.loaded_bytes / (gpu.bandwidth * L2_SPEEDUP)
    return elements * max(2 * instructions / gpu.single_flops, loads) * gpu.multiprocessors
