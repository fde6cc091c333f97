"""The FP8 family: a kernel that quantizes each operand, and the Hopper prefill kernel on the results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....cost.roofline import ATTAINED_BANDWIDTH, LAUNCH_SECONDS, Estimate, roofline
from ...family import Family
from ..forward.cost import execution
from ..forward.family import first_to_fit
from ..primitives.tma_plan import takes_hopper
from .config import FP8_TILE, Fp8Config, fp8_width
from .plan import launch_plan

_SOFTMAX_FLOPS = 31  # that a warpgroup's softmax takes the time of, for each score
_QUANTIZING_SHARE = 0.8  # of the attained bandwidth


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Fp8Config]:
    """A thread holds the result twice, which leaves no room for wider values, nor for scores that load their own."""
    has_registers = problem.value_size <= 128 and problem.score_loads <= bool(problem.staged_itemsize)
    if problem.fp8 and takes_hopper(problem, gpu) and not problem.latent and has_registers:
        yield from first_to_fit([Fp8Config(2, FP8_TILE, lazy=not problem.exact_softmax)], problem, gpu)


def estimate(config: Fp8Config, problem: Problem, gpu: Gpu) -> Estimate:
    found = roofline(execution(config, replace(problem, on_queries=None), gpu, _SOFTMAX_FLOPS), problem, gpu)
    sizes, rate = _quantized_bytes(problem), gpu.bandwidth * ATTAINED_BANDWIDTH * _QUANTIZING_SHARE
    return replace(
        found,
        seconds=found.seconds + sum(LAUNCH_SECONDS + 3 * size / rate for size in sizes if size),
        hbm_bytes=found.hbm_bytes + 2 * sum(sizes),
        peak_flops=2 * gpu.half_flops,
        repeats_key_work=False,
    )


def _quantized_bytes(problem: Problem) -> list[int]:
    """Of Q, K and V. Those that are stored in FP8 are read in place, but V must be transposed."""
    works = (problem.on_queries, problem.on_keys)
    q, k = (0 if work and work.is_e4m3 and not work.gathers else fp8_width(problem.key_size) for work in works)
    keys = problem.heads * problem.keys
    return [problem.heads * problem.group * problem.queries * q, keys * k, keys * fp8_width(problem.value_size)]


FP8 = Family("fp8", "prefill", candidates, estimate, launch_plan)
