"""Has AOTInductor's C++ wrapper call functions of our own text, in place of operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .operators import named_arguments, outside_modes

Size: TypeAlias = int | sympy.Expr


@dataclass(frozen=True)
class WrapperInput:
    """A tensor among an operator's arguments."""

    position: int  # among those tensors
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size  # in elements, from the start of its buffer
    dtype: torch.dtype
    device: torch.device


class Bounds(NamedTuple):
    symbol: sympy.Symbol
    least: int
    most: int | None


@dataclass(frozen=True)
class WrapperCall:
    """The calls of two layers are equal if only their tensors' addresses differ."""

    operator: OpOverload
    arguments: tuple[tuple[str, Any], ...]  # by name. A list is a tuple, and a tensor one of the `inputs`
    inputs: tuple[WrapperInput, ...]
    device: torch.device
    symbols: tuple[Bounds, ...]
    sizes: tuple[sympy.Expr, ...]  # all that are dynamic in the arguments, after the symbols themselves
    origin: fx.Node | None = field(compare=False)


class CppFunction(NamedTuple):
    """It takes `{device type, device index}`, a call's `inputs`, its `sizes`, and a handle to fill for each result."""

    name: str
    definitions: str  # what the wrapper still lacks for it


def size_at(size: sympy.Expr, values: dict[sympy.Symbol, int]) -> int:
    return values[size] if size.is_Symbol else int(sympy_interp(PythonReferenceAnalysis, values, size))


def compile_and_package(
    program: torch.export.ExportedProgram,
    package_path: Any,
    configs: Mapping[str, Any],
    operators: Sequence[OpOverload],
    define: Callable[[WrapperCall], CppFunction],
) -> str:
    """As torch's `aoti_compile_and_package`, with the functions that `define` gives for calls of these operators."""
    from torch._inductor import config

    # With it off, torch 2.14 also compiles the wrapper's lines outside the model's class.
    if configs.get("triton.autotune_at_compile_time", config.triton.autotune_at_compile_time) is False:
        raise ValueError("a package that carries fuseattn's kernels needs Inductor's triton.autotune_at_compile_time")
    # An operator with shims, even none, stays out of the proxy executor, which looks up schemas as a package loads.
    option = "aot_inductor.custom_ops_to_c_shims"
    shims = {**configs.get(option, config.aot_inductor.custom_ops_to_c_shims), **{op: [] for op in operators}}
    with contextlib.ExitStack() as stack:
        for operator in operators:
            stack.enter_context(_written_by(define, operator))
        return torch._inductor.aoti_compile_and_package(
            program, package_path=package_path, inductor_configs={**configs, option: shims}
        )


@contextlib.contextmanager
def _written_by(define: Callable[[WrapperCall], CppFunction], operator: OpOverload) -> Iterator[None]:
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    class Line(ExternKernelAllocLine):
        def codegen(self, code: Any) -> None:
            wrapper: Any = self.wrapper
            node: Any = self.node
            call = _call_of(node)
            with outside_modes():
                function = define(call)
            wrapper.header.splice(function.definitions)
            results = [result.get_name() for result in node.outputs or [node]]
            arguments = [
                f"{{aoti_torch_device_type_{call.device.type}(), this->device_idx_}}",
                *(tensor.codegen_reference() for tensor in node.inputs),
                *map(wrapper.codegen_sizevar, call.sizes),
                *results,
            ]
            code.writeline(f"RAIIAtenTensorHandle {', '.join(results)};")
            code.writeline(f"{function.name}({', '.join(arguments)});")

    table, name = registry.CUSTOM_EXTERN_KERNEL_CODEGEN, f"torch.ops.{operator}"
    earlier = table.get(name)

    def write(node: Any, writeline: Callable[[Any], None]) -> None:
        if earlier and earlier.python and not V.graph.aot_mode:  # another thread's torch.compile
            earlier.python(node, writeline)
        else:
            writeline((Line if V.graph.aot_mode else ExternKernelAllocLine)(V.graph.wrapper_code, node))

    table[name] = registry.CustomCodegen(python=write)  # torch calls this hook for C++ too, and never its `cpp` one
    try:
        yield
    finally:
        del table[name]
        if earlier:
            table[name] = earlier


def _call_of(node: Any) -> WrapperCall:
    from torch._inductor.virtualized import V

    sizevars, dynamic = V.graph.sizevars, []

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(map(plain, value))
        value = value.node.expr if isinstance(value, torch.SymInt) else value
        if not isinstance(value, sympy.Expr):
            return value
        if (value := sizevars.simplify(value)).is_number:
            return int(value)
        dynamic.append(value)
        return value

    def described(position: int, x: Any) -> WrapperInput:
        shape, strides, offset = plain((x.get_size(), x.get_stride(), x.get_layout().offset))
        return WrapperInput(position, shape, strides, offset, x.get_dtype(), x.get_device())

    def bounds(symbol: sympy.Symbol) -> Bounds:
        known = sizevars.shape_env.bound_sympy(symbol)
        is_bounded = all(isinstance(end, sympy.Integer) for end in (known.lower, known.upper))
        return Bounds(symbol, int(known.lower), int(known.upper)) if is_bounded else Bounds(symbol, 0, None)

    inputs = tuple(described(position, x) for position, x in enumerate(node.inputs))
    named = named_arguments(node.op_overload, *node.unflatten_args(inputs, node.constant_args))
    arguments = tuple((name, plain(value)) for name, value in named.items())
    symbols = sorted({symbol for size in dynamic for symbol in size.free_symbols}, key=str)
    sizes = tuple(dict.fromkeys([*symbols, *dynamic]))
    origin = next((x for x in node.origins if x.target is node.op_overload), None)
    return WrapperCall(node.op_overload, arguments, inputs, node.get_device(), (*map(bounds, symbols),), sizes, origin)
