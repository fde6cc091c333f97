"""Builds and loads the kernel of a step, once for all plans that Triton would treat alike."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import cause_of, logger
from ..kernels.devices import INTERPRETING
from ..kernels.launch_plan import KernelStep
from . import cuda_driver
from .miscompiles import is_miscompiled
from .parameters import are_declared, parameters_of
from .reassembly import reassemble


class BuildError(RuntimeError):
    """Triton could not compile a kernel."""


class Built(NamedTuple):
    compiled: Any  # Triton's
    launches_directly: bool  # whether `direct.py` can launch it, or only Triton's own launcher


class Compiler:
    def __init__(self) -> None:
        # A failure is kept too, so that each new length does not spend seconds on it.
        self._builds: dict[Hashable, Built | str] = {}
        self.checked: set[Hashable] = set()  # the builds that `calibration.py` has found right

    def built(self, step: KernelStep, args: Sequence[Any], device: torch.device) -> Built:
        """The step's kernel, for these values of its arguments and for any that Triton would treat alike."""
        kernel = _kernel(step.kernel)
        if INTERPRETING:
            return Built(kernel, launches_directly=False)
        key = step.kernel, step.options, device, _specialisation(kernel, args)
        if key not in self._builds:
            self._builds[key] = self._build(kernel, step, args)
        if isinstance(built := self._builds[key], str):
            raise BuildError(f"{built}, in {step.name}")
        return built

    def _build(self, kernel: Any, step: KernelStep, args: Sequence[Any]) -> Built | str:
        try:
            compiled = self.compile(kernel, step, args)
            if is_miscompiled(compiled.asm["ptx"]):
                return "ptxas 12.8 would give wrong code"
            return Built(compiled, self.load(compiled, step))
        except Exception as error:
            logger.debug("%s does not compile", step.name, exc_info=error)
            return cause_of(error)

    def compile(self, kernel: Any, step: KernelStep, args: Sequence[Any]) -> Any:
        compiled = kernel.run(*args, grid=step.grid, warmup=True, **dict(step.options))
        reassemble(compiled)
        return compiled

    def load(self, compiled: Any, step: KernelStep) -> bool:
        """Onto the current device. Returns whether it can be launched directly."""
        compiled[step.grid]
        return has_plain_launch(compiled, step)

    def driver(self) -> cuda_driver.Driver:
        return cuda_driver.driver()


def has_plain_launch(compiled: Any, step: KernelStep) -> bool:
    """Triton's instrumentation gives a kernel scratch memory or further parameters, which only its launcher passes."""
    metadata = compiled.metadata
    is_special = metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1
    return not is_special and are_declared(parameters_of(step, compiled), compiled.asm["ptx"])


_kernel = functools.cache(pkgutil.resolve_name)


def _specialisation(kernel: Any, args: Sequence[Any]) -> Hashable:
    """What Triton compiles into the kernel of these arguments."""
    return tuple(
        repr(arg) if param.is_constexpr else None if param.do_not_specialize else _assumed_of(arg)
        for param, arg in zip(kernel.params, args, strict=True)
    )


def _assumed_of(arg: Any) -> Hashable:
    if isinstance(arg, tuple):
        return tuple(map(_assumed_of, arg))
    if isinstance(arg, int):
        return arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31
    if isinstance(arg, Tensor):
        return arg.dtype, arg.data_ptr() % 16 == 0
    if hasattr(arg, "block_shape"):  # a descriptor, which has a layout only in Gluon
        return arg.base.dtype, getattr(arg, "layout", None), *arg.block_shape
    return type(arg).__name__
