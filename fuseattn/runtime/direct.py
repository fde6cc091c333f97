"""Runs a plan straight on the CUDA driver. It is printed as Python that has only addresses left to fill in."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ..kernels.launch_plan import (
    Buffer,
    Given,
    KernelStep,
    LaunchPlan,
    Number,
    Stride,
    TensorRef,
    TorchStep,
    View,
    WholeCall,
)
from .bindings import value_of, viewed
from .cuda_driver import Driver, LaunchConfig, launch_config
from .parameters import Parameter, TensorMap, parameters_of

_KNOWN_ADDRESSES = 256  # for each descriptor. Layers share a launch, and torch's allocator repeats its addresses


class DirectLaunch:
    def __init__(self, plan: LaunchPlan, kernels: Sequence[Any], driver: Driver, device: torch.device) -> None:
        """`kernels` holds Triton's loaded kernel for each step that has one."""
        self._driver, self._device = driver, device.index
        self._tensors = tuple(tensor.name for tensor in plan.bindings(Given))
        self._numbers = [*plan.bindings(Number), *plan.bindings(Stride)]
        self._needs_call = bool(plan.bindings(WholeCall))
        self._scope: dict[str, Any] = {"empty": driver.empty_strided, "viewed": viewed}
        self._lines = [f"stream = {self._named(driver.current_stream)}({self._device})"]
        self._addressed: set[str] = set()
        self._functions: dict[tuple[str, ...], Callable[..., None]] = {}
        for number, step in enumerate(plan.steps):
            for buffer in plan.allocated_before(number):
                self._lines.append(
                    f"{buffer.name} = empty(*{self._named((buffer.shape, buffer.strides, buffer.dtype))})"
                )
            self._lines.append(
                self._torch_line(step) if isinstance(step, TorchStep) else self._kernel_line(step, kernels[number])
            )
            self._lines += [f"del {buffer.name}" for buffer in plan.freed_after(number)]

    def __call__(self, call: Any) -> None:
        given = call.bindings()
        self._function(self._tensors)(call, self._numbers_in(given), *map(given.get, self._tensors))

    def shortcut(self, call: Any, names: tuple[str, ...], results: Sequence[Tensor]) -> Callable[..., Any] | None:
        """For calls with the very sizes and strides of this one: it takes their inputs, and allocates their results.

        `names` are those of the inputs and then of the results. It gives None while another device is current.
        """
        if self._needs_call:
            return None
        launch, numbers = self._function(names), self._numbers_in(call.bindings())
        layouts = [(tuple(result.shape), result.stride(), result.dtype) for result in results]
        device, current_device, empty = self._device, self._driver.current_device, self._driver.empty_strided

        def run(*inputs: Tensor | None) -> list[Tensor] | None:
            if current_device() != device:
                return None
            results = [*itertools.starmap(empty, layouts)]
            launch(None, numbers, *inputs, *results)
            return results

        return run

    def _numbers_in(self, given: dict[str, Any]) -> tuple[int, ...]:
        return tuple(value_of(number, given) for number in self._numbers)

    def _function(self, names: tuple[str, ...]) -> Callable[..., None]:
        if names not in self._functions:
            defined: dict[str, Any] = {}
            exec(
                _compiled("\n    ".join([f"def launch(call, numbers, {', '.join(names)}):", *self._lines])),
                self._scope,
                defined,
            )
            self._functions[names] = defined["launch"]
        return self._functions[names]

    def _torch_line(self, step: TorchStep) -> str:
        def argument(binding: Any) -> str:
            if isinstance(binding, View):
                return f"viewed({binding.base.name}, {self._named(binding)})"
            if isinstance(binding, (Given, Buffer)):
                return binding.name
            return "call" if isinstance(binding, WholeCall) else self._named(binding)

        return f"{self._named(step.function)}({', '.join(map(argument, step.args))})"

    def _kernel_line(self, step: KernelStep, compiled: Any) -> str:
        parameters = parameters_of(step, compiled)
        varying = [self._varying(parameter.value) for parameter in parameters if not _is_constant(parameter)]
        return f"{self._named(_launcher(step, compiled, parameters, self._driver))}(stream, {', '.join(varying)})"

    def _varying(self, value: Any) -> str:
        if isinstance(value, TensorMap):
            encode = functools.lru_cache(_KNOWN_ADDRESSES)(self._driver.tensor_map_encoder(value.layout))
            return f"{self._named(encode)}({self._varying(value.tensor)})"
        if not isinstance(value, TensorRef):
            return f"numbers[{self._numbers.index(value)}]"
        base, offset = (value.base, value.offset * value.dtype.itemsize) if isinstance(value, View) else (value, 0)
        assert isinstance(base, (Given, Buffer))
        if base.name not in self._addressed:
            self._addressed.add(base.name)
            self._lines.append(f"{base.name}_address = {base.name}.data_ptr()")
        return f"{base.name}_address + {self._named(offset)}" if offset else f"{base.name}_address"

    def _named(self, value: Any) -> str:
        """Only the names that a family chose reach the text, so plans that differ in their sizes share their code."""
        name = f"_{len(self._scope)}"
        self._scope[name] = value
        return name


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<fuseattn launch plan>", "exec")


def _is_constant(parameter: Parameter) -> bool:
    return isinstance(parameter.value, (int, float))


def _launcher(step: KernelStep, compiled: Any, parameters: Sequence[Parameter], driver: Driver) -> Callable[..., None]:
    """It takes the stream, and the parameters that are not constant.

    One block of memory holds the driver's configuration, then those parameters, then the constant ones.
    """
    order = sorted(range(len(parameters)), key=lambda n: _is_constant(parameters[n]))
    starts = itertools.accumulate(
        (struct.calcsize(parameters[n].code) for n in order), initial=ctypes.sizeof(LaunchConfig)
    )
    *offsets, size = starts
    memory = (ctypes.c_uint64 * (size // 8 + 1))()
    metadata = compiled.metadata
    config = bytes(launch_config(step.grid, metadata.num_warps, metadata.shared, bool(metadata.launch_pdl)))
    ctypes.memmove(memory, config, len(config))
    pointers = (ctypes.c_void_p * len(parameters))()
    for n, offset in zip(order, offsets, strict=True):
        pointers[n] = ctypes.addressof(memory) + offset
        if _is_constant(parameters[n]):
            struct.pack_into(f"={parameters[n].code}", memory, offset, parameters[n].value)

    at_stream = LaunchConfig.stream.offset
    after_stream = config[at_stream + LaunchConfig.stream.size :]
    codes = "".join(parameter.code for parameter in parameters if not _is_constant(parameter))
    pack, lock = struct.Struct(f"=Q{len(after_stream)}s{codes}").pack_into, threading.Lock()
    arguments = ctypes.addressof(memory), compiled.function, ctypes.addressof(pointers), None
    launch_kernel = driver.launch_kernel

    def launch(stream: int, *values: Any) -> None:
        with lock:  # the driver has copied the parameters by the time that it returns
            pack(memory, at_stream, stream, after_stream, *values)
            result = launch_kernel(*arguments)
        if result:
            driver.check(result)

    launch.keeps_alive = pointers, compiled  # type: ignore[attr-defined]
    return launch
