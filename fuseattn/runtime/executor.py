"""Builds a plan's kernels, and gives the function that runs it for a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..kernels.launch_plan import Given, JaxStep, KernelStep, LaunchPlan
from .bindings import WHOLE_CALL, value_of
from .compiler import Built, Compiler
from .direct import DirectLaunch

Launch = Callable[[Any], None]


def executable(plan: LaunchPlan, example: Any, compiler: Compiler) -> Launch:
    """For calls with the example's `cache_key`."""
    named = example.bindings()
    check_devices({given.name: named[given.name].device for given in plan.bindings(Given)}, example.device)
    kernels = built_kernels(plan, named, compiler, example.device)
    compiled = [kernel and kernel.compiled for kernel in kernels]
    if any(kernels) and all(kernel.launches_directly for kernel in kernels if kernel):
        return DirectLaunch(plan, compiled, compiler.driver(), example.device)
    return functools.partial(_step_by_step, plan, compiled)


def check_devices(of_tensors: Mapping[str, torch.device], wanted: torch.device) -> None:
    for name, device in of_tensors.items():
        if device != wanted:
            raise ValueError(f"{name} is on {device}, but the attention runs on {wanted}")


def built_kernels(
    plan: LaunchPlan, given: dict[str, Any], compiler: Compiler, device: torch.device
) -> list[Built | None]:
    """For each step that has one. `given` is a call's `bindings`, whose tensors may be on the meta device."""
    buffers = {buffer.name: torch.empty(buffer.shape, dtype=buffer.dtype, device="meta") for buffer in plan.lifetimes}
    named = given | buffers
    return [
        compiler.built(step, [value_of(arg, named, to_build=True) for arg in step.args], device)
        if isinstance(step, KernelStep)
        else None
        for step in plan.steps
    ]


def _step_by_step(plan: LaunchPlan, kernels: Sequence[Any], call: Any) -> None:
    """Through Triton's own launcher, or its interpreter."""
    named = call.bindings() | {WHOLE_CALL: call}
    for number, step in enumerate(plan.steps):
        for buffer in plan.allocated_before(number):
            named[buffer.name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=call.device)
        assert not isinstance(step, JaxStep)
        run = kernels[number][step.grid] if isinstance(step, KernelStep) else step.function
        run(*(value_of(arg, named) for arg in step.args))
        for buffer in plan.freed_after(number):
            del named[buffer.name]
