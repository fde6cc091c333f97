"""A configuration of the portable backward kernels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ....cost.gpus import Gpu
from ....cost.problem import Problem, power_of_two
from ...backward.config import RESERVED_BYTES, BackwardConfig, Tiling, row_width


@dataclass(frozen=True)
class PortableBackwardConfig(BackwardConfig):
    passes: int = 1  # two where the registers cannot hold dK beside dV


def joint_tiling(problem: Problem, gpu: Gpu) -> Tiling | None:
    """For the steps of `joint.py`, where they apply."""
    is_plain = problem.itemsize == 2 and not (problem.score_loads or problem.deterministic)
    fills_tiles = problem.key_size > 32 and min(problem.queries, problem.keys) > 64
    if not (gpu.multiplies_from_registers and is_plain and fills_tiles) or row_width(problem) > 256:
        return None
    # On an A100, a third stage leaves no room for the buffers of anything that the score loads.
    stages = 2 if problem.masked_by_data or problem.key_loads or problem.row_words > 2 else 3
    wider = Tiling(128, 64, 8, stages), Tiling(64, 64, 4, 2)
    for tiling in (Tiling(128, 32, 4, 3),) if row_width(problem) <= 128 else wider:
        operands = (tiling.owned + (tiling.stages - 1) * tiling.step) * row_width(problem)
        if 2 * (operands + 2 * tiling.owned * tiling.step) + 2 * RESERVED_BYTES <= gpu.shared_bytes:
            return tiling
    return None


def dk_dv_tiling(problem: Problem, gpu: Gpu) -> Tiling:
    return _tiling(problem, gpu, problem.keys, problem.queries, summed=row_width(problem))


def dq_tiling(problem: Problem, gpu: Gpu) -> Tiling:
    return _tiling(problem, gpu, problem.queries, problem.keys, summed=power_of_two(problem.key_size))


def _tiling(problem: Problem, gpu: Gpu, owned_length: int, stepped_length: int, summed: int) -> Tiling:
    """`summed` is the width of the gradients that a program holds."""
    widths = row_width(problem)
    if gpu.multiplies_from_registers and problem.itemsize == 2 and not problem.score_loads and widths <= 256:
        # Each warp reads all of a step's operands, so it takes as many rows as its registers hold.
        best = Tiling(128, 32, 4, 3 if widths <= 128 else 2) if summed <= 128 else Tiling(128, 64, 8, 2)
        buffered = 2 * (best.owned + (best.stages - 1) * best.step) * widths
        if min(owned_length, stepped_length) > 64 and buffered + 2 * RESERVED_BYTES <= gpu.shared_bytes:
            return best
    if problem.itemsize == 2:
        tiles = [(128, 64), (64, 64), (64, 32), (32, 32)] if widths <= 256 else [(128, 32), (64, 32), (32, 32)]
    else:  # the pieces of larger tiles spill
        tiles = [(64, 32)] * (widths <= 128) + [(32, 32)] * (widths <= 256)
    for (owned, step), stages in itertools.product((*tiles, (16, 16)), (3, 2) if problem.itemsize == 2 else (2,)):
        owned, step = min(owned, power_of_two(owned_length)), min(step, power_of_two(stepped_length))
        buffered = ((owned + stages * step) * widths + 2 * owned * step) * problem.itemsize
        if problem.itemsize == 4:  # whose pieces take six bytes for each element
            buffered += 2 * ((owned + step) * widths + 2 * owned * step)
        if buffered + stages * owned * step * 4 * problem.score_loads + 2 * RESERVED_BYTES <= gpu.shared_bytes:
            return Tiling(owned, step, 8 if owned * (widths + 2 * step) * problem.itemsize >= 2**16 else 4, stages)
    return Tiling(16, 16, 4, 1)
