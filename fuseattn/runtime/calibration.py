"""On a GPU that the cost model was not fitted to, a site's first call checks the likely kernels and takes the fastest.

The contenders are the best plans of each family, and torch's own kernel where that can run the call. The winner is kept
on disk, but each process checks every build that it runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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
from .executor import Launch, built_kernels, executable

TORCH = "torch"  # in place of a family's name
_TILES_OF_A_FAMILY = 2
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
    return _recorded(call, problem, gpu)[0] or None


def launch_plan(
    call: Call | Backward, ranked: Sequence[Plan], problem: Problem, gpu: Gpu, compiler: Compiler
) -> LaunchPlan:
    """Raises if no contender both builds and agrees with the reference."""
    family, config = _recorded(call, problem, gpu)
    # At a length nearby, the winning family may have other configurations.
    contenders = sorted(_contenders(call, ranked, gpu), key=lambda x: (x.family != family, x.config != config))
    if timings.is_capturing(call.device):
        return contenders[0].launch_plan()
    right = _Check(call, gpu, compiler).right_ones(contenders)
    best, launch = next(right)
    if _is_timed(call) and best.family != family:
        with contextlib.suppress(torch.OutOfMemoryError):  # the call alone may still fit
            best = _fastest(call, {best: launch, **dict(right)}, gpu)
            _record(call, problem, gpu).write(f"{best.family}\n{best.config}")
    return best.launch_plan()


def _contenders(call: Call | Backward, ranked: Sequence[Plan], gpu: Gpu) -> list[_Contender]:
    """In the order of their estimates, which are too uncertain here to rule out a family."""
    chosen = autotune.likely_plans(ranked) if _forward(call).autotunes else []
    for name in {plan.family.name for plan in ranked}:
        plans = [plan for plan in ranked if plan.family.name == name]
        by_tiles: dict[str, Plan] = {}  # since the next best plan often differs only in its stages
        for plan in plans:
            by_tiles.setdefault(plan.estimate.summary, plan)
        chosen += autotune.likely_plans([*by_tiles.values()], _TILES_OF_A_FAMILY)
        chosen += [plan for plan in plans if plan.estimate.has_plain_softmax][:1]
    found = [
        _Contender(plan.family.name, repr(plan.config), functools.partial(plan.launch_plan, call, gpu))
        for plan in ranked
        if plan in chosen
    ]
    # The launch of a step serves many lengths, for each of which cuDNN would plan anew.
    if _is_timed(call) and not _forward(call).dynamic_kv_len and (backend := sdpa.backend_for(call)) is not None:
        step = TorchStep(sdpa.forward if isinstance(call, Call) else sdpa.backward, (WholeCall(), backend))
        found.append(_Contender(TORCH, backend.name, functools.partial(LaunchPlan, (step,))))
    return found


class _Check:
    """Holds contenders against a sample of one call."""

    def __init__(self, call: Call | Backward, gpu: Gpu, compiler: Compiler) -> None:
        self._call, self._gpu, self._compiler = call, gpu, compiler

    @functools.cached_property
    def _sample(self) -> Sample | None:
        """None where this call can show nothing. A call of another shape then tries again."""
        with contextlib.suppress(torch.OutOfMemoryError):
            return sample if (sample := Sample(self._call)).is_telling else None
        return None

    def right_ones(self, contenders: Sequence[_Contender]) -> Iterator[tuple[_Contender, Launch]]:
        """Each is built only once it is asked for. Raises if there is none."""
        failure: str | None = "all that built gave wrong results"
        for contender in contenders:
            try:
                launch = executable(plan := contender.launch_plan(), self._call, self._compiler)
                is_right = self._passes(contender, plan, launch)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                logger.debug("%s %s failed to build or launch", contender.family, contender.config, exc_info=error)
                failure = failure and cause_of(error)
                continue
            if is_right:
                failure = None
                yield contender, launch
            else:
                warn_of_fallback(
                    f"a {contender.family} kernel gives wrong results on the {self._gpu.name}; not using it"
                )
        if failure:
            raise RuntimeError(failure)

    def _passes(self, contender: _Contender, plan: LaunchPlan, launch: Launch) -> bool:
        call, compiler = self._call, self._compiler
        kernels = built_kernels(plan, call.bindings(), compiler, call.device)
        build = contender.config, _direction(call), _forward(call).spec, *kernels
        if build in compiler.checked:
            return True
        if self._sample is None:
            launch(call)
            return True
        if is_right := self._sample.agrees_with(launch):
            compiler.checked.add(build)
        return is_right


def _fastest(call: Call | Backward, launches: dict[_Contender, Launch], gpu: Gpu) -> _Contender:
    times = {
        contender: max(timings.seconds(launch, call), _LEAST_TORCH_SECONDS * (contender.family == TORCH))
        for contender, launch in launches.items()
    }
    best = min(times, key=times.__getitem__)
    measured = ", ".join(f"{contender.family} {seconds * 1e6:.1f} us" for contender, seconds in times.items())
    logger.info("%s wins a %s pass on the %s: %s", best.family, _direction(call), gpu.name, measured)
    return best


def _is_timed(call: Call | Backward) -> bool:
    """Plans sum in different orders, so a clock must not choose where the bits are promised."""
    return not (torch.are_deterministic_algorithms_enabled() or _forward(call).policy.batch_invariant)


def _recorded(call: Call | Backward, problem: Problem, gpu: Gpu) -> tuple[str, str]:
    """The winner's family and configuration, or two empty strings."""
    family, _, config = ((_is_timed(call) and _record(call, problem, gpu).read()) or "").partition("\n")
    return family, config


def _record(call: Call | Backward, problem: Problem, gpu: Gpu) -> timings.Record:
    return timings.Record(f"{_direction(call)} pass", _forward(call), problem, gpu)


def _direction(call: Call | Backward) -> str:
    return "forward" if isinstance(call, Call) else "backward"


def _forward(call: Call | Backward) -> Call:
    return call if isinstance(call, Call) else call.forward
