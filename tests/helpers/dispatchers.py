"""Dispatchers for tests: ones that are held to some plans, and ones that launch nothing."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

from fuseattn.cost.gpus import GPUS
from fuseattn.runtime import dispatch
from fuseattn.runtime.compiler import Compiler


def changed(**fields):
    """A context in which calls go to the dispatcher in use, but with these fields and with nothing prepared."""
    return dispatch.using(replace(dispatch.current(), **fields))


def after_each(kind, action):
    """A context in which every call of that kind is handed to `action` once it has run."""
    outer = dispatch.current()

    class Watching(dispatch.Dispatcher):
        def run(self, call):
            outer.run(call)
            if isinstance(call, kind):
                action(call)

    return dispatch.using(Watching(outer.gpu_of, outer.runs_kernels, outer.select))


def as_for_a_gpu():
    """A context in which the pass plans as for a GPU, where long keys get a schedule. Calls run as they would have."""
    outer = dispatch.current()

    class Pretending(dispatch.Dispatcher):
        def run(self, call):
            outer.run(call)

    return dispatch.using(Pretending(runs_kernels=lambda _: True))


def of(name, wanted=lambda config: True):
    """Accepts a family's plans, or some of them."""
    return lambda plan: plan.family.name == name and wanted(plan.config)


@contextlib.contextmanager
def _selecting(is_backward, choose):
    launched, others = [], dispatch.current().select

    def select(plans):
        if not plans or (plans[0].family.variant == "backward") != is_backward:
            return others(plans) if others else []
        if not (plan := choose(plans)):
            return []

        def launch_plan(*args):
            launched.append(plan)
            return plan.family.launch_plan(*args)

        return [replace(plan, family=replace(plan.family, launch_plan=launch_plan))]

    with changed(select=select):
        yield launched


def forcing(wanted, rank=0, **changes):
    """Forward calls take the best plan that `wanted` accepts, or a later one. Yields the plans that were launched."""

    def choose(plans):
        accepted = [replace(plan, config=replace(plan.config, **changes)) for plan in plans if wanted(plan)]
        return accepted and accepted[rank % len(accepted)]

    return _selecting(False, choose)


def forcing_backward(name, carries_dq=False, **changes):
    def choose(plans):
        accepted = filter(of(name, lambda config: config.carries_dq == carries_dq), plans)
        return next((replace(plan, config=replace(plan.config, **changes)) for plan in accepted), None)

    return _selecting(True, choose)


class Launch(NamedTuple):
    name: str
    grid: tuple
    built_for: tuple  # the arguments that Triton specialised the kernel on
    args: tuple
    kernel: object  # what `build` gave


class Unlaunched(Compiler):
    """Notes each launch, and runs none. By default it builds nothing either."""

    def __init__(self, build=lambda kernel, step, args: SimpleNamespace(asm={"ptx": ""})):
        super().__init__()
        self.build, self.launches = build, []

    def compile(self, kernel, step, args):
        built, launches = self.build(kernel, step, args), self.launches

        class Compiled:
            asm = built.asm

            def __getitem__(self, grid):
                return lambda *given: launches.append(Launch(step.name, grid, args, given, built))

        return Compiled()

    def load(self, compiled, step):
        return False


@contextlib.contextmanager
def unlaunched(gpu=GPUS["H100"], **options):
    """Tensors on any device are planned for as if they were on this GPU. Yields the launches."""
    compiler = Unlaunched(**options)
    with changed(gpu_of=lambda _: gpu, runs_kernels=lambda _: True, compiler=compiler):
        yield compiler.launches
