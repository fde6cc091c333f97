"""Under max-autotune, times the cost model's best plans on a real call."""

from __future__ import annotations

from collections.abc import Sequence

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..errors import logger
from ..kernels.call import Call
from ..kernels.family import Plan
from . import timings
from .compiler import Compiler
from .executor import executable

_MOST_PLANS = 5
_MOST_SLOWDOWN = 1.6  # as predicted, beside the best plan


def likely_plans(ranked: Sequence[Plan], most: int = _MOST_PLANS) -> list[Plan]:
    return [plan for plan in ranked[:most] if plan.estimate.seconds <= _MOST_SLOWDOWN * ranked[0].estimate.seconds]


def best_plan(call: Call, ranked: Sequence[Plan], problem: Problem, gpu: Gpu, compiler: Compiler) -> Plan:
    plans, record = likely_plans(ranked), timings.Record("autotuning", call, problem, gpu)
    if winner := record.read():
        return next((plan for plan in plans if repr(plan) == winner), plans[0])
    if len(plans) == 1 or not timings.has_clock(call.device) or timings.is_capturing(call.device):
        return plans[0]
    times = {plan: timings.seconds(executable(plan.launch_plan(call, gpu), call, compiler), call) for plan in plans}
    logger.debug("autotuning measured %s", times)
    fastest = min(plans, key=times.__getitem__)
    record.write(repr(fastest))
    return fastest
