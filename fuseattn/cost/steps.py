"""Terms from which a family predicts the time that one multiprocessor computes for.

Work on the ordinary cores is counted in float32 FLOPs. The constants are fitted to timings on an H100.
"""

from __future__ import annotations

from .gpus import Gpu
from .problem import Problem, RowWork

MEMORY_LATENCY = 0.7e-6
L2_SPEEDUP = 1.8  # over HBM


def overlapped(power: float, *times: float) -> float:
    """Between the sum and the longest. The higher the power, the better they overlap."""
    return sum(time**power for time in times) ** (1 / power)


def row_seconds(work: RowWork | None, elements: int, gpu: Gpu) -> float:
    """Elementwise work on a tile. Its loads come from the L2 cache."""
    if work is None:
        return 0.0
    instructions = work.operations + work.loaded_bytes * (2 if work.scattered else 0.25)
    loads = work.loaded_bytes / (gpu.bandwidth * L2_SPEEDUP)
    return elements * max(2 * instructions / gpu.single_flops, loads) * gpu.multiprocessors


def prologue_and_epilogue_seconds(problem: Problem, rows: int, gpu: Gpu, resident: int = 1) -> float:
    """The absorbed work on a tile of queries and on its result."""
    works = ((problem.on_queries, problem.key_size), (problem.on_result, problem.value_size))
    return sum(row_seconds(work, rows * size, gpu) + MEMORY_LATENCY / 2 / resident for work, size in works if work)
