"""Times the cost model's best plans on a real call, and keeps the winner in Triton's cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..cost.gpus import Gpu
from ..cost.problem import Problem, power_of_two
from ..errors import logger
from ..ir.text import spec_text
from ..kernels.call import Call
from ..kernels.family import Plan
from ..version import source_hash
from .compiler import Compiler
from .executor import Launch, executable

_MOST_PLANS = 5
_MOST_SLOWDOWN = 1.6  # as predicted, beside the best plan
_ENTRY = "fuseattn-plan.txt"


def best_plan(call: Call, ranked: Sequence[Plan], problem: Problem, gpu: Gpu, compiler: Compiler) -> Plan:
    from triton.runtime.cache import get_cache_manager

    slowest = _MOST_SLOWDOWN * ranked[0].estimate.seconds
    plans = [plan for plan in ranked[:_MOST_PLANS] if plan.estimate.seconds <= slowest]
    site = spec_text(call.spec, call.policy), call.dtype, _rounded(problem), gpu
    cache = get_cache_manager(source_hash(repr(site)))
    if path := cache.get_file(_ENTRY):
        with open(path, errors="replace") as entry:
            winner = entry.read()
        return next((plan for plan in plans if repr(plan) == winner), plans[0])
    if len(plans) == 1 or not _can_time(call):
        return plans[0]
    times = {plan: _milliseconds(executable(plan.launch_plan(call, gpu), call, compiler), call) for plan in plans}
    logger.debug("autotuning measured %s", times)
    fastest = min(plans, key=times.__getitem__)
    cache.put(repr(fastest), _ENTRY, binary=False)
    return fastest


def _rounded(problem: Problem) -> Problem:
    """So that a cache which grows by a token at a time is not tuned at every step."""
    lengths = {name: power_of_two(getattr(problem, name), 1) for name in ("queries", "keys")}
    return replace(problem, density=round(problem.density, 1), **lengths)  # type: ignore[arg-type]


def _can_time(call: Call) -> bool:
    return call.q.is_cuda and not torch.cuda.is_current_stream_capturing()


def _milliseconds(launch: Launch, call: Call) -> float:
    from triton.testing import do_bench

    return do_bench(lambda: launch(call), warmup=5, rep=25, return_mode="median")
