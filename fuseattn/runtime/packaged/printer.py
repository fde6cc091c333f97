"""Prints launch plans as C++ over `launch.h`, as `direct.py` prints them as Python."""

from __future__ import annotations

import string
import struct
import textwrap
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from ...kernels.launch_plan import Buffer, Given, KernelStep, Step, TensorRef, TorchStep, View
from ...torch_private.cpp_wrapper import CppFunction, WrapperCall
from ..cuda_driver import FAULTY_BIT, LAST_FAULTY_DRIVER, TensorMapLayout
from ..parameters import Parameter, TensorMap, parameters_of, place_of
from .cases import Case, Cases, DynamicSize, Unpackageable

_TYPES = {"i": "int32_t", "q": "int64_t", "Q": "uint64_t"}  # by their codes for `struct`
_TORCH_STEPS: dict[Any, str] = {Tensor.zero_: "zero_", Tensor.copy_: "copy_"}
_ESCAPED = [chr(byte) if chr(byte) in f"{string.ascii_letters}_" else f"\\{byte:03o}" for byte in range(256)]
_BYTES_A_LINE = 1024


class Printer:
    """For one package, in which each kernel and each plan is defined once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._kernels: dict[str, str] = {}  # by Triton's hash
        self._unwritten: list[str] = []
        self._has_written_header = False

    def function(self, call: WrapperCall, found: Cases) -> CppFunction:
        parameters = {"device": "Device"}
        parameters |= {f"input{n}": "AtenTensorHandle" for n in range(len(call.inputs))}
        parameters |= {f"size{n}": "int64_t" for n in range(len(call.sizes))}
        parameters |= {f"result{n}": "Owned&" for n in range(len(found.cases[0].results))}
        declared = ", ".join(f"{kind} {name}" for name, kind in parameters.items())

        def defined(kind: str, lines: Sequence[str]) -> str:
            body = textwrap.indent("\n".join(lines), "  ")
            return self._defined(kind, "void", f"({declared}) {{\n{body}\n}}")

        plans = [defined("plan", self._lines(case)) for case in found.cases]
        return self.named(defined("site", _choice(found, plans, [*parameters])) if found.ranges else plans[0])

    def named(self, function: str) -> CppFunction:
        """One that is defined by now, here or in `launch.h`."""
        definitions = _in_namespace(self._unwritten) if self._unwritten else ""
        header = "" if self._has_written_header else _header()
        self._unwritten, self._has_written_header = [], True
        return CppFunction(f"::fuseattn::{function}", header + definitions)

    def _defined(self, kind: str, before: str, after: str) -> str:
        """The name of the definition that has this text around its name."""
        if (before, after) not in self._names:
            self._names[before, after] = name = f"{kind}_{len(self._names)}"
            self._unwritten.append(f"{before} {name}{after}")
        return self._names[before, after]

    def _lines(self, case: Case) -> list[str]:
        plan = case.plan
        lines = ["const Queue queue(device);"] * bool(plan.steps)
        for name, given in case.inputs.items():
            lines.append(f"Tensor {_variable(name)} = placed(device, input{given.position}, {given.remainder});")
        lines += [_allocation(name, result) for name, result in case.results.items()]
        for number, step in enumerate(plan.steps):
            lines += [_allocation(buffer.name, buffer) for buffer in plan.allocated_before(number)]
            lines.append(self._step_line(step, case.kernels[number], case))
            lines += [f"{_variable(buffer.name)}.owner.reset();" for buffer in plan.freed_after(number)]
        return lines + [f"result{n} = std::move({_variable(name)}.owner);" for n, name in enumerate(case.results)]

    def _step_line(self, step: Step, compiled: Any, case: Case) -> str:
        if isinstance(step, TorchStep):
            return _torch_line(step, case)
        assert isinstance(step, KernelStep)
        parameters = ", ".join(self._parameter(parameter, case) for parameter in parameters_of(step, compiled))
        return f"{self._kernel(compiled)}.launch(queue, {_braced(step.grid)}, {parameters});"

    def _kernel(self, compiled: Any) -> str:
        if compiled.hash not in self._kernels:
            metadata = compiled.metadata
            cubin = self._defined("cubin", "alignas(64) const char", f"[] =\n{_literal(compiled.asm['cubin'])};")
            numbers = metadata.target.arch, metadata.num_warps, metadata.shared, int(bool(metadata.launch_pdl))
            facts = _braced([_literal(metadata.name.encode()), cubin, *numbers])
            self._kernels[compiled.hash] = self._defined("kernel", "Kernel", f"(Kernel::Facts{facts});")
        return self._kernels[compiled.hash]

    def _parameter(self, parameter: Parameter, case: Case) -> str:
        code, value = parameter
        if isinstance(value, TensorMap):
            return f"tensor_map({self._layout(value.layout)}, {_address(value.tensor)})"
        if isinstance(value, TensorRef):
            return _address(value)
        value = case.numbers.get(value, value)
        if isinstance(value, DynamicSize):
            return f"{_TYPES[code]}(size{value.position})"
        bits = int.from_bytes(struct.pack(f"={code}", value), "little")
        if code == "f":  # by its bits, which also spell an infinity
            return f"uint32_t({bits:#x})"
        return f"{_TYPES[code]}({value if abs(value) < 2**63 else hex(bits)})"

    def _layout(self, layout: TensorMapLayout) -> str:
        arrays = map(_braced, (layout.shape, layout.byte_strides[1:], layout.box))
        fields = _braced([layout.data_type, layout.swizzle, len(layout.shape), *arrays, int(layout.is_small)])
        return self._defined("layout", "const TensorMapLayout", f"{fields};")


def _header() -> str:
    constants = [
        f"constexpr int kLastFaultyDriver = {LAST_FAULTY_DRIVER};",
        f"constexpr unsigned long long kFaultyBit = {FAULTY_BIT:#x};",
    ]
    return _in_namespace(constants) + resources.files(__package__).joinpath("launch.h").read_text()


def _in_namespace(definitions: Sequence[str]) -> str:
    return "\n".join(["namespace fuseattn {", "namespace {", *definitions, "}", "}", ""])


def _choice(found: Cases, plans: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Looks a plan up by the symbols, which are the first of the sizes."""
    chosen = [len(plans) if number is None else number for number in found.chosen]
    rows = (",".join(map(str, chosen[start : start + 256])) for start in range(0, len(chosen), 256))
    return [
        f"static constexpr decltype(&{plans[0]}) plans[] = {_braced([*plans, 'nullptr'])};",
        "static constexpr uint16_t chosen[] = {",
        *(f"{row}," for row in rows),
        "};",
        "int64_t point = 0;",
        *(f"point = point * {len(x)} + position(size{n}, {x[0]}, {x[-1]});" for n, x in enumerate(found.ranges)),
        "const auto plan = plans[chosen[point]];",
        'if (!plan) fail("a dynamic size is too small for an attention, which needs keys");',
        f"plan({', '.join(arguments)});",
    ]


def _torch_line(step: TorchStep, case: Case) -> str:
    def argument(binding: Any) -> str:
        base, offset = (binding.base, binding.offset) if isinstance(binding, View) else (binding, 0)
        # In a plan that serves many lengths, a given tensor has the layout of only one.
        is_known = isinstance(base, Buffer) or (isinstance(base, Given) and not case.numbers)
        if step.function not in _TORCH_STEPS or not is_known or base.dtype != binding.dtype:
            raise Unpackageable(f"its launch plan has a step that only Python can run: {step.function.__name__}")
        return f"{_variable(base.name)}.view({_braced(binding.shape)}, {_braced(binding.strides)}, {offset})"

    arguments = ", ".join(map(argument, step.args))
    return f"{_TORCH_STEPS[step.function]}({arguments});"


def _variable(name: str) -> str:
    """No name that a family chooses is then a keyword, or hides one of `launch.h`."""
    return f"the_{name}"


def _address(tensor: TensorRef) -> str:
    base, offset = place_of(tensor)
    return f"{_variable(base.name)}.address" + f" + {offset}" * bool(offset)


def _allocation(name: str, tensor: TensorRef) -> str:
    layout = f"{_braced(tensor.shape)}, {_braced(tensor.strides)}, {_dtype(tensor.dtype)}"
    return f"Tensor {_variable(name)} = empty(device, {layout});"


def _dtype(dtype: torch.dtype) -> str:
    return f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}()"


def _braced(items: Iterable[Any]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _literal(data: bytes) -> str:
    """A string, which compiles far faster than a list of numbers."""
    lines = (data[start : start + _BYTES_A_LINE] for start in range(0, len(data), _BYTES_A_LINE))
    return "\n".join(f'"{"".join(map(_ESCAPED.__getitem__, line))}"' for line in lines)
