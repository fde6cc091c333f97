"""The wide families, forward and backward: plain Triton, for any GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....cost.gpus import Gpu
from ....cost.limits import fits_schedule
from ....cost.problem import Problem, ceil_div, power_of_two
from ....cost.roofline import ATTAINED_BANDWIDTH, LAUNCH_SECONDS, Estimate, Tile, peak_flops
from ...backward.config import Tiling
from ...family import Family
from . import backward_plan, plan
from .config import Matmul, WideBackwardConfig, WideConfig, launches

_ATTAINED_RATE = 0.5
_LEAST_BUSY_SHARE = 0.25  # below it, the portable backward kernels make up for their spills


def _deepest(rows: int, columns: int, problem: Problem, gpu: Gpu, depths: Sequence[int] = (3, 2)) -> Matmul | None:
    options = (Matmul(rows, columns, 128 // problem.itemsize, stages) for stages in depths)
    return next((matmul for matmul in options if matmul.fits(problem, gpu)), None)


class _Sides(NamedTuple):
    scores: int
    values: Sequence[int]  # features of the result for each program
    products: Sequence[int]  # features of a gradient, best first


def _sides(problem: Problem) -> _Sides:
    if problem.itemsize == 2:
        return _Sides(128, (256, 128), (128,))
    return _Sides(128, (64,), (64,)) if problem.tf32 else _Sides(64, (128, 64), (128, 64))


def _takes(problem: Problem) -> bool:
    return problem.is_wide or (problem.crowds_registers and not problem.latent)


def candidates(problem: Problem, gpu: Gpu) -> Iterator[WideConfig]:
    """They read Q, K and V as they are stored."""
    if not _takes(problem) or problem.on_queries or problem.on_keys or problem.on_values:
        return
    side, widths, _ = _sides(problem)
    rows = min(side, power_of_two(problem.queries))
    if fits_schedule(problem, rows, side) and (scores := _deepest(rows, side, problem, gpu)):
        for width in dict.fromkeys(min(width, power_of_two(problem.value_size)) for width in widths):
            if values := _deepest(rows, width, problem, gpu, (4, 3, 2)):
                yield WideConfig(scores, values)


def backward_candidates(problem: Problem, gpu: Gpu) -> Iterator[WideBackwardConfig]:
    side, _, widths = _sides(problem)
    is_needed = problem.is_wide or (_takes(problem) and _busy_share(problem, side, gpu) >= _LEAST_BUSY_SHARE)
    if is_needed and (scores := _deepest(side, side, problem, gpu)):
        tiling = Tiling(scores.rows, scores.depth, scores.warps, scores.stages)
        products = next(filter(None, (_deepest(side, width, problem, gpu) for width in widths)))
        yield WideBackwardConfig(tiling, tiling, scores=scores, products=products)


def _key_programs(problem: Problem, side: int) -> int:
    """For dK and dV, whose queries are not split."""
    return problem.heads * ceil_div(problem.keys, side) * ceil_div(problem.key_size + problem.value_size, 128)


def _busy_share(problem: Problem, side: int, gpu: Gpu) -> float:
    """Of the tiles, and of the GPU, in the backward pass."""
    filled = math.prod(n / (ceil_div(n, side) * side) for n in (problem.queries, problem.keys))
    return filled * min(1, _key_programs(problem, side) / gpu.multiprocessors)


def _visited(problem: Problem, tile: Matmul) -> int:
    """The scores of all tiles that are not skipped."""
    keys = min(ceil_div(problem.keys, tile.columns), problem.density * problem.keys / tile.columns + 1) * tile.columns
    return round(problem.heads * problem.group * ceil_div(problem.queries, tile.rows) * tile.rows * keys)


def _seconds(flops: int, programs: int, tile: Matmul, problem: Problem, gpu: Gpu) -> float:
    """Of a kernel whose launches have so many programs each. A tile of 128 by 256 reads the least for its work."""
    reads = 1 / tile.rows + 1 / tile.columns
    rate = peak_flops(problem, gpu) * _ATTAINED_RATE * (1 / (64 * reads)) ** 0.5
    return flops / rate * max(1, gpu.multiprocessors / programs)


def estimate(config: WideConfig, problem: Problem, gpu: Gpu) -> Estimate:
    scores, values, visited = config.scores, config.values, _visited(problem, config.scores)
    pieces = ceil_div(problem.value_size, values.columns)
    parts = launches(problem, scores.rows, 1, pieces, gpu)
    items = len(parts[0])
    seconds = _seconds(
        2 * visited * problem.key_size, items * ceil_div(problem.keys, scores.columns), scores, problem, gpu
    )
    seconds += _seconds(2 * visited * pieces * values.columns, items * pieces, values, problem, gpu)
    hbm_bytes = problem.query_bytes + problem.key_bytes + 2 * visited * problem.itemsize
    return Estimate(
        "prefill",
        max(seconds, hbm_bytes / gpu.bandwidth / ATTAINED_BANDWIDTH) + 2 * len(parts) * LAUNCH_SECONDS,
        hbm_bytes,
        peak_flops(problem, gpu),
        Tile(scores.rows, scores.columns),
        f"tiles of {scores.rows} x {scores.columns}, weights stored for {items * scores.rows:,} queries at a time",
        score_crossings=2,
        correction=0.7 if problem.tf32 else 1,
    )


def backward_estimate(config: WideBackwardConfig, problem: Problem, gpu: Gpu) -> Estimate:
    tile, visited = config.scores, _visited(problem, config.scores)
    each_feature = 2 * visited
    by_keys = each_feature * (problem.key_size + problem.value_size), _key_programs(problem, tile.rows)
    others = each_feature * (2 * problem.key_size + problem.value_size), gpu.multiprocessors
    return Estimate(
        "backward",
        sum(_seconds(flops, programs, tile, problem, gpu) for flops, programs in (by_keys, others)),
        3 * (problem.query_bytes + problem.key_bytes) + 5 * visited * problem.itemsize,
        peak_flops(problem, gpu),
        Tile(tile.rows, tile.columns),
        f"tiles of {tile.rows} x {tile.columns}",
        score_crossings=5,
        correction=1.4 if problem.itemsize == 2 else 1,
    )


WIDE = Family("wide", "prefill", candidates, estimate, plan.launch_plan)
WIDE_BACKWARD = Family("wide", "backward", backward_candidates, backward_estimate, backward_plan.launch_plan)
