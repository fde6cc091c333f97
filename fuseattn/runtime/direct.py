"""Runs a plan straight on the CUDA driver. It is printed as Python that has only addresses left to fill in."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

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
from .parameters import Parameter, TensorMap, parameters_of, place_of

Run = Callable[..., list[Tensor] | None]

_KNOWN_ADDRESSES = 256  # for each descriptor. Layers share a launch, and torch's allocator repeats its addresses
_LAUNCH = """
def launch(call, numbers, {inputs}):
    {addresses}
    {steps}
"""
_SHORTCUT = """
def bind(numbers, {constants}):
    def run({inputs}):
        {addresses}
        if ({moves}) & 15 or current_device() != device:
            return None
        {results}
        {steps}
        return [{returned}]
    return run
"""


class Place(NamedTuple):
    """Where a shortcut finds an input: so many bytes after the first element of the tensor that it is given."""

    name: str | None  # among the call's `bindings`, if the tensor is one
    offset: int = 0


class DirectLaunch:
    def __init__(self, plan: LaunchPlan, kernels: Sequence[Any], driver: Driver, device: torch.device) -> None:
        """`kernels` holds Triton's loaded kernel for each step that has one."""
        self._driver = driver
        self._tensors = tuple(tensor.name for tensor in plan.bindings(Given))
        self._numbers = [*plan.bindings(Number), *plan.bindings(Stride)]
        self.needs_call = bool(plan.bindings(WholeCall))
        of_torch = LaunchPlan(tuple(step for step in plan.steps if isinstance(step, TorchStep)))
        self.given_to_torch = {tensor.name for tensor in of_torch.bindings(Given)}
        self._scope: dict[str, Any] = {"empty": driver.empty_strided, "viewed": viewed, "device": device.index}
        self._scope |= {"current_device": driver.current_device, "current_stream": driver.current_stream}
        self._lines = ["stream = current_stream(device)"]
        for number, step in enumerate(plan.steps):
            assert isinstance(step, KernelStep | TorchStep)
            for buffer in plan.allocated_before(number):
                layout = self._named((buffer.shape, buffer.strides, buffer.dtype))
                self._lines += [f"{buffer.name} = empty(*{layout})", _address_line(buffer.name)]
            self._lines.append(
                self._torch_line(step) if isinstance(step, TorchStep) else self._kernel_line(step, kernels[number])
            )
            self._lines += [f"del {buffer.name}" for buffer in plan.freed_after(number)]
        addresses, steps = ("\n    ".join(lines) for lines in (map(_address_line, self._tensors), self._lines))
        self._launch = self._defined(_LAUNCH.format(inputs=", ".join(self._tensors), addresses=addresses, steps=steps))
        self._binder = functools.cache(self._new_binder)

    def __call__(self, call: Any) -> None:
        given = call.bindings()
        self._launch(call, self._numbers_in(given), *map(given.get, self._tensors))

    def shortcuts(self, call: Any, results: Mapping[str, Tensor]) -> Callable[[Sequence[Place], bool], Run]:
        """For calls with the very sizes and strides of this one: from where their inputs lie, to what runs them.

        That allocates their results, though if so asked, all calls share those that are empty. It gives None while
        another device is current, or for inputs that are otherwise aligned.
        """
        given = call.bindings()
        numbers, addresses = self._numbers_in(given), {name: given[name].data_ptr() for name in self._tensors}
        layouts = {name: (tuple(result.shape), result.stride(), result.dtype) for name, result in results.items()}
        empty = tuple(name for name, result in results.items() if not result.numel())

        def shortcut(places: Sequence[Place], shares_empty: bool) -> Run:
            offsets = {name: offset for name, offset in places if name and name in addresses}
            shared = empty if shares_empty else ()
            return self._binder(tuple(place.name for place in places), tuple(layouts), shared)(
                numbers,
                *offsets.values(),
                *map(addresses.get, offsets),
                *(
                    self._driver.empty_strided(*layout) if name in shared else layout
                    for name, layout in layouts.items()
                ),
            )

        return shortcut

    def _new_binder(
        self, inputs: tuple[str | None, ...], results: tuple[str, ...], shared: tuple[str, ...]
    ) -> Callable[..., Run]:
        read = [name for name in inputs if name in self._tensors]
        constants = [f"{name}_{what}" for what in ("offset", "first_address") for name in read]
        constants += [name if name in shared else f"{name}_layout" for name in results]
        made = [f"{name} = empty(*{name}_layout)" for name in results if name not in shared]
        made += [_address_line(name) for name in results if name in self._tensors]
        joined = "\n        ".join
        text = _SHORTCUT.format(
            constants=", ".join(constants),
            inputs=", ".join(name or f"_unused_{n}" for n, name in enumerate(inputs)),
            addresses=joined(f"{_address_line(name)} + {name}_offset" for name in read),
            moves=" | ".join(f"{name}_address - {name}_first_address" for name in read) or 0,
            results=joined(made),
            steps=joined(self._lines),
            returned=", ".join(results),
        )
        return self._defined(text)

    def _numbers_in(self, given: dict[str, Any]) -> tuple[int, ...]:
        return tuple(value_of(number, given) for number in self._numbers)

    def _defined(self, text: str) -> Callable[..., Any]:
        defined: dict[str, Callable[..., Any]] = {}
        exec(_compiled(text), self._scope, defined)
        return defined.popitem()[1]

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
        base, offset = place_of(value)
        return f"{base.name}_address + {self._named(offset)}" if offset else f"{base.name}_address"

    def _named(self, value: Any) -> str:
        """Only the names that a family chose reach the text, so plans that differ in their sizes share their code."""
        name = f"_{len(self._scope)}"
        self._scope[name] = value
        return name


def _address_line(tensor: str) -> str:
    return f"{tensor}_address = {tensor}.data_ptr()"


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
