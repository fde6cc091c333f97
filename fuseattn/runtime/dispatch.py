"""Plans a call of any kind and runs it. A kernel that cannot be built gives way, with a warning, to the next best."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..errors import cause_of, logger, warn_of_fallback
from ..kernels import devices
from ..kernels.backward.call import Backward
from ..kernels.call import Call, Matrix, Scan, Shifted, Tangent
from ..kernels.common.schedule_plan import scan_plan
from ..kernels.family import Plan
from ..kernels.launch_plan import LaunchPlan
from ..kernels.portable.matrix.plan import matrix_plan
from ..kernels.portable.shifted.plan import shifted_plan
from ..kernels.portable.tangent.plan import tangent_plan
from ..kernels.problems import problem_of
from ..kernels.reference import backward, forward, schedule, tangent
from . import autotune, calibration, families, timings, widening
from .compiler import Compiler
from .executor import Launch, executable

AnyCall = Call | Backward | Scan
_REFERENCE: dict[type, Launch] = {
    Call: forward.run,
    Backward: backward.run,
    Scan: schedule.run,
    Matrix: forward.store_weights,
    Shifted: forward.store_shifted,
    Tangent: tangent.run,
}
# The kinds of call that have one kernel, and so no families.
_PLANS: dict[type, Callable[[Any, Gpu], LaunchPlan]] = {
    Matrix: matrix_plan,
    Shifted: shifted_plan,
    Tangent: tangent_plan,
}
_MAX_PREPARED = 2048  # every length of a prompt makes an entry
_this_thread = threading.local()


class _Attempt(NamedTuple):
    name: str  # for a warning
    launch_plan: Callable[[], LaunchPlan]


class _OfThread(threading.local):
    """A thread's first call goes the long way, which gives it a CUDA context."""

    def __init__(self) -> None:
        self.shortcuts: dict[Hashable, Any] = {}  # see `shortcuts.py` and `call_sites.py`


@dataclass(frozen=True)
class Dispatcher:
    """Tests and benchmarks run on one of their own: see `using`."""

    gpu_of: Callable[[torch.device], Gpu] = devices.gpu_of
    runs_kernels: Callable[[torch.device], bool] = devices.runs_kernels
    select: families.Selection | None = None
    compiler: Compiler = field(default_factory=Compiler)
    prepared: dict[Hashable, Launch] = field(default_factory=dict, init=False)  # by the calls' `cache_key`
    of_thread: _OfThread = field(default_factory=_OfThread, init=False)

    def run(self, call: AnyCall) -> Launch | None:
        """Returns the launch that it prepared for such calls, if there is one."""
        if not (self.runs_kernels(call.device) and devices.kernels_are_allowed()):
            _REFERENCE[type(call)](call)
            return None if self.runs_kernels(call.device) else _REFERENCE[type(call)]
        if devices.INTERPRETING and widening.holds_bfloat16(call):
            widening.run_widened(call, self.run)
            return None
        with _launching_on(call.device):
            if launch := self.prepared.get(key := call.cache_key()):
                launch(call)
                return launch
            if len(self.prepared) >= _MAX_PREPARED:
                self.prepared.clear()
            return self.prepared.setdefault(key, self._run_first(call))

    def ranked(self, problem: Problem, gpu: Gpu, variant: str | None = None) -> Sequence[Plan]:
        return families.ranked(problem, gpu, variant, self.select)

    def plan_of(self, call: Call | Backward, gpu: Gpu) -> Plan:
        """What the call runs, unless that is timed or fails to build. Its tensors may be on the meta device."""
        if not (plans := self.ranked(problem_of(call), gpu, call.variant)):
            raise ValueError(_nothing_fits(call, gpu))
        return plans[0]

    def winner_of(self, call: Call | Backward, gpu: Gpu) -> str | None:
        """What calibration has chosen for such calls, if any has run. The tensors may be on the meta device."""
        if self.select or not calibration.applies(call, gpu) or not devices.has_triton():
            return None
        return calibration.winner(call, problem_of(call), gpu)

    def _run_first(self, call: AnyCall) -> Launch:
        failed = cause = ""  # and not the error, whose traceback would keep the call's tensors alive
        for attempt in self.attempts(call):
            if failed:
                warn_of_fallback(f"{failed}; using {attempt.name} ({cause})")
            try:
                launch = executable(attempt.launch_plan(), call, self.compiler)
                launch(call)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                failed, cause = f"{attempt.name} failed to build or launch", cause_of(error)
                logger.debug(failed, exc_info=error)
            else:
                return launch
        if failed:
            instead = "no tile skipping" if isinstance(call, Scan) else "unfused operators"
            warn_of_fallback(f"{failed}; using {instead} ({cause})")
        _REFERENCE[type(call)](call)
        return _REFERENCE[type(call)]

    def attempts(self, call: AnyCall) -> Iterator[_Attempt]:
        """Each family's best plan, fastest first, and then the same with small tiles and no TMA."""
        if isinstance(call, Scan):
            yield _Attempt("the scan of a mask", lambda: scan_plan(call))
            return
        if plan := _PLANS.get(type(call)):
            yield _Attempt(f"the {type(call).__name__.lower()} kernel", lambda: plan(call, self.gpu_of(call.device)))
            return
        problem, gpu = problem_of(call), self.gpu_of(call.device)
        cramped = replace(problem, tma=False), replace(gpu, shared_bytes=gpu.shared_bytes // 3)
        if not self.ranked(problem, gpu, call.variant):
            warn_of_fallback(f"{_nothing_fits(call, gpu)}; using unfused operators")
        for wanted, limits in ((problem, gpu), cramped):
            plans, tiles = self.ranked(wanted, limits, call.variant), " with small tiles" * (limits is not gpu)
            while plans:
                family, is_contest = plans[0].family.name, self._calibrates(call, gpu)
                which = "each family's" if is_contest else f"the {family}"
                name = f"{which} kernel{tiles} for heads of {problem.key_size} in {call.dtype}"
                yield _Attempt(name, functools.partial(self._launch_plan, call, plans, wanted, limits))
                plans = [plan for plan in plans if plan.family.name != family and not is_contest]

    def _calibrates(self, call: Call | Backward, gpu: Gpu) -> bool:
        return not self.select and timings.has_clock(call.device) and calibration.applies(call, gpu)

    def _launch_plan(self, call: Call | Backward, plans: Sequence[Plan], problem: Problem, gpu: Gpu) -> LaunchPlan:
        if self._calibrates(call, gpu):
            return calibration.launch_plan(call, plans, problem, gpu, self.compiler)
        plan = plans[0]
        if isinstance(call, Call) and call.autotunes:
            plan = autotune.best_plan(call, plans, problem, gpu, self.compiler)
        logger.debug("preparing %s", plan)
        return plan.launch_plan(call, gpu)


def _nothing_fits(call: Call | Backward, gpu: Gpu) -> str:
    return f"no {call.variant or 'attention'} kernel fits in {gpu.shared_bytes} bytes of shared memory"


def _launching_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if devices.INTERPRETING:
        from .interpreter import running

        return running()
    if device.type != "cuda":
        return contextlib.nullcontext()
    if not hasattr(_this_thread, "has_context"):
        # A thread has no CUDA context until it calls the runtime, and the driver needs one.
        with torch.cuda.device(device.index):
            torch.cuda.set_device(device)
        _this_thread.has_context = True
    return torch.cuda.device(device.index)


def _from_the_environment() -> Dispatcher:
    """A private switch for tests and benchmarks, such as `FUSEATTN_FAMILY=portable,decode`."""
    names = os.environ.get("FUSEATTN_FAMILY", "").replace(",", " ").split()
    return Dispatcher(select=families.of_families(names) if names else None)


_in_use = [_from_the_environment()]


def current() -> Dispatcher:
    return _in_use[-1]


@contextlib.contextmanager
def using(dispatcher: Dispatcher) -> Iterator[Dispatcher]:
    """On every thread, since autograd runs the backward pass on its own."""
    _in_use.append(dispatcher)
    try:
        yield dispatcher
    finally:
        _in_use.pop()
