"""Times the cost model's best plans on a real call, and keeps the winner in Triton's cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from ..cost.gpus import Gpu
from ..cost.problem import Plan, Problem, power_of_two
from ..cost.roofline import ranked
from ..errors import logger
from ..ir.text import spec_text
from ..version import source_hash
from .call import Call

_MOST_PLANS = 5
_MOST_SLOWDOWN = 1.6  # as predicted, beside the best plan
_ENTRY = "fuseattn-plan.txt"


def best_plan(call: Call, problem: Problem, gpu: Gpu, prepare: Callable[[Plan], Callable[[Call], None]]) -> Plan:
    from triton.runtime.cache import get_cache_manager

    estimates = ranked(problem, gpu, call.spec.variant)[:_MOST_PLANS]
    plans = [found.plan for found in estimates if found.seconds <= _MOST_SLOWDOWN * estimates[0].seconds]
    cache = get_cache_manager(source_hash(repr((spec_text(call.spec), call.q.dtype, _rounded(problem), gpu))))
    if path := cache.get_file(_ENTRY):
        with open(path, errors="replace") as entry:
            winner = entry.read()
        return next((plan for plan in plans if repr(plan) == winner), plans[0])
    if len(plans) == 1 or not _can_time(call):
        return plans[0]
    times = {plan: _milliseconds(functools.partial(prepare(plan), call)) for plan in plans}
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


def _milliseconds(launch: Callable[[], None]) -> float:
    from triton.testing import do_bench

    return do_bench(launch, warmup=5, rep=25, return_mode="median")
