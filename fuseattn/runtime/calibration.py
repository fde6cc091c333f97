"""On a GPU that the cost model was not fitted to, a site's first call checks the likely kernels and takes the fastest.

The contenders are the best plans of each family, and torch's own kernel where that can run the call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..errors import cause_of, logger, warn_of_fallback
from ..kernels.backward.call import Backward
from ..kernels.call import Call
from ..kernels.family import Plan
from ..kernels.launch_plan import LaunchPlan, TorchStep, WholeCall
from ..kernels.reference import sdpa
from ..kernels.reference.sample import Sample
from . import autotune, timings
from .compiler import Compiler
from .executor import executable

TORCH = "torch"  # in place of a family's name
_PLANS_OF_A_FAMILY = 2
# torch's kernel has no direct launch, and a call that goes the long way keeps the host busy for about this long.
_LEAST_TORCH_SECONDS = 100e-6


class _Contender(NamedTuple):
    family: str
    config: str  # its repr
    launch_plan: Callable[[], LaunchPlan]


def applies(call: Call | Backward, gpu: Gpu) -> bool:
    return not (gpu.is_measured or _forward(call).policy.uncalibrated)


def winner(call: Call | Backward, problem: Problem, gpu: Gpu) -> str | None:
    """The family that such a call chose earlier, in any process. This one's tensors may be on the meta device."""
    return (_record(call, problem, gpu).read() or "").partition("\n")[0] or None


def launch_plan(
    call: Call | Backward, ranked: Sequence[Plan], problem: Problem, gpu: Gpu, compiler: Compiler
) -> LaunchPlan:
    """Raises if no contender both builds and agrees with the reference."""
    record, contenders = _record(call, problem, gpu), _contenders(call, ranked, gpu)
    family, _, config = (record.read() or "").partition("\n")
    if known := [contender for contender in contenders if contender.family == family]:
        # At a length nearby, the family may have other configurations.
        return next((contender for contender in known if contender.config == config), known[0]).launch_plan()
    if not timings.is_capturing(call.device):
        with contextlib.suppress(torch.OutOfMemoryError):  # the call alone may still fit
            best = _contest(call, contenders, sample := Sample(call), gpu, compiler)
            if sample.is_telling:
                record.write(f"{best.family}\n{best.config}")
            return best.launch_plan()
    return contenders[0].launch_plan()


def _contenders(call: Call | Backward, ranked: Sequence[Plan], gpu: Gpu) -> list[_Contender]:
    """In the order of their estimates, which are too uncertain here to rule out a family."""
    chosen = autotune.likely_plans(ranked) if _forward(call).autotunes else []
    for name in {plan.family.name for plan in ranked}:
        by_tiles: dict[str, Plan] = {}  # since the next best plan often differs only in its stages
        for plan in (plan for plan in ranked if plan.family.name == name):
            by_tiles.setdefault(plan.estimate.summary, plan)
        chosen += autotune.likely_plans([*by_tiles.values()], _PLANS_OF_A_FAMILY)
    found = [
        _Contender(plan.family.name, repr(plan.config), functools.partial(plan.launch_plan, call, gpu))
        for plan in ranked
        if plan in chosen
    ]
    if _is_timed(call) and sdpa.takes(call):
        step = TorchStep(sdpa.forward if isinstance(call, Call) else sdpa.backward, (WholeCall(),))
        found.append(_Contender(TORCH, "", functools.partial(LaunchPlan, (step,))))
    return found


def _contest(
    call: Call | Backward, contenders: Sequence[_Contender], sample: Sample, gpu: Gpu, compiler: Compiler
) -> _Contender:
    times: dict[_Contender, float] = {}
    failure = "each disagrees with the reference"
    for contender in contenders:
        try:
            launch = executable(contender.launch_plan(), call, compiler)
            is_right = sample.agrees_with(launch)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.debug("%s %s failed to build or launch", contender.family, contender.config, exc_info=error)
            failure = cause_of(error)
            continue
        if not is_right:
            warn_of_fallback(f"a {contender.family} kernel gives wrong results on the {gpu.name}, so it is not used")
        elif _is_timed(call):
            times[contender] = max(timings.seconds(launch, call), _LEAST_TORCH_SECONDS * (contender.family == TORCH))
        else:
            return contender
    if not times:
        raise RuntimeError(failure)
    best = min(times, key=times.__getitem__)
    measured = ", ".join(f"{contender.family} {seconds * 1e6:.1f} us" for contender, seconds in times.items())
    logger.info("%s wins a %s pass on the %s: %s", best.family, _direction(call), gpu.name, measured)
    return best


def _is_timed(call: Call | Backward) -> bool:
    """Plans sum in different orders, so a clock must not choose where the bits are promised."""
    return not (torch.are_deterministic_algorithms_enabled() or _forward(call).policy.batch_invariant)


def _record(call: Call | Backward, problem: Problem, gpu: Gpu) -> timings.Record:
    subject = f"{_direction(call)} pass, {'timed' if _is_timed(call) else 'checked'}"
    return timings.Record(subject, _forward(call), problem, gpu)


def _direction(call: Call | Backward) -> str:
    return "forward" if isinstance(call, Call) else "backward"


def _forward(call: Call | Backward) -> Call:
    return call if isinstance(call, Call) else call.forward
