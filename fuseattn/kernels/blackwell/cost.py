"""The time that the Blackwell kernel computes for. It comes from the units' rates, and is not fitted to any timing."""

from __future__ import annotations

from ...cost.gpus import Gpu
from ...cost.problem import Problem, power_of_two
from ...cost.roofline import Execution
from ...cost.steps import MEMORY_LATENCY, overlapped, prologue_and_epilogue_seconds
from .config import ROWS, BlackwellConfig, has_tensor_memory

_ATTAINED_FLOPS, _ROW_FLOPS = 0.8, 900  # as on an H100. The second is for a step's barriers and each row's statistics
_CUBIC_SHARE, _CUBIC_INSTRUCTIONS = 0.25, 5  # these counts are those of the SASS for sm_100
_WEIGHT_INSTRUCTIONS = 3.5  # for each score: its exponent, its power, the row's sum, and half a conversion


def execution(config: BlackwellConfig, problem: Problem, gpu: Gpu) -> Execution:
    step = _step_seconds(config, problem, gpu)
    return Execution(
        "prefill",
        ROWS,
        config.keys,
        step_seconds=step,
        item_seconds=step * (1 + config.lazy / 2) + MEMORY_LATENCY + prologue_and_epilogue_seconds(problem, ROWS, gpu),
        tiles_in_flight=config.stages,
        occupancy=1,
    )


def _step_seconds(config: BlackwellConfig, problem: Problem, gpu: Gpu) -> float:
    """Four units work side by side. At 128 features on a B200, the exponentials alone take as long as the matmuls."""
    scores, value_width = ROWS * config.keys, power_of_two(problem.value_size)
    width, cubics = power_of_two(problem.key_size) + value_width, _CUBIC_SHARE * config.polynomial
    matmuls = 2 * scores * width / (gpu.half_flops * _ATTAINED_FLOPS)
    exponentials = scores * (1 - cubics) * problem.has_softmax / gpu.exponentials
    # `tcgen05` reads Q, K and V once. Without it, each warp or group of four reads all of K and V.
    readers = 1 if has_tensor_memory(gpu) else 2 if gpu.capability[0] == 9 else 8
    operands = 2 * (ROWS * power_of_two(problem.key_size) + readers * config.keys * width) / gpu.shared_bandwidth
    each_score = _WEIGHT_INSTRUCTIONS + cubics * _CUBIC_INSTRUCTIONS + problem.score_operations - 1
    each_score += 8 * problem.score_loads
    rescaling = (scores + ROWS * value_width) * (problem.has_softmax and not config.lazy)  # with the search for maxima
    ordinary = (2 * (scores * each_score + rescaling) + ROWS * _ROW_FLOPS) / gpu.single_flops
    return overlapped(2 if config.specialised else 1.5, matmuls, exponentials, operands, ordinary) * gpu.multiprocessors
