"""The time that the Hopper prefill kernel computes for. The constants are fitted to timings on an H100."""

from __future__ import annotations

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....cost.roofline import Execution
from ....cost.steps import MEMORY_LATENCY, overlapped, prologue_and_epilogue_seconds
from .config import HopperConfig

_ATTAINED_FLOPS = 0.81  # at the clock that the power limit then leaves
LAZY_FLOPS, EXACT_FLOPS, _MASKED_FLOPS = 19, 36, 99  # that a warpgroup's softmax takes the time of, for each score
_LOADER_SLOWDOWN = {"tma": 1.0, "copy": 1.15, "compute": 1.55}
_EXPOSED = {"softmax": 0.55, "first": 1.3, "none": 1.8}  # how much of its matmuls' time a warpgroup waits, by overlap


def execution(config: HopperConfig, problem: Problem, gpu: Gpu, softmax_flops: float) -> Execution:
    step = _step_seconds(config, problem, gpu, softmax_flops)
    item = _masked_steps(config, problem) * (_step_seconds(config, problem, gpu, _MASKED_FLOPS) - step)
    item += 20 * config.rows * problem.value_size * gpu.multiprocessors / gpu.single_flops / config.resident
    item += MEMORY_LATENCY / 2 if config.q_stages == 1 else 0
    return Execution(
        "prefill",
        config.rows,
        config.keys,
        step_seconds=step,
        item_seconds=item + prologue_and_epilogue_seconds(problem, config.rows, gpu, config.resident),
        tiles_in_flight=config.stages,
        occupancy=config.resident,
        persistent=config.resident,
        key_itemsize=config.itemsize,
    )


def _step_seconds(config: HopperConfig, problem: Problem, gpu: Gpu, softmax_flops: float) -> float:
    """The warpgroups share the tensor cores and the ordinary ones, and each must also get through its own chain."""
    scores, speedup = 64 * config.keys, 2 // config.itemsize
    width = sum(config.chunks(problem.key_size) + config.chunks(problem.value_size))
    matmuls = 2 * scores * width / (gpu.half_flops * speedup * _ATTAINED_FLOPS)
    matmuls *= 1.06 if config.keys < 128 else 1  # shared memory can barely feed so narrow a product
    of_the_site = 10.5 * speedup * problem.score_operations + 20 * problem.score_loads - 8 * bool(config.staged_stages)
    others = (scores * (softmax_flops + of_the_site) + 64 * 1500) / gpu.single_flops
    warpgroups = config.warpgroups * config.resident
    chain = others + matmuls * _EXPOSED[config.overlap]
    seconds = overlapped(6, chain, warpgroups * matmuls, warpgroups * others * 0.48) * _LOADER_SLOWDOWN[config.loader]
    return seconds * gpu.multiprocessors / config.resident


def _masked_steps(config: HopperConfig, problem: Problem) -> float:
    """For each tile of queries. A first step, which must find the maxima, counts as a part of one."""
    if problem.density < 1:
        return config.rows / config.keys + (config.rows % config.keys > 0)
    return 1 if problem.keys % config.keys or problem.masked_by_data else 0.25
