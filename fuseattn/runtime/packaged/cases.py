"""Plans and builds all that one call in a package can launch.

Dynamic sizes are bounded, so the call is made on meta tensors at each of their values. The values that give the same
`cache_key` share a plan, as they would in Python.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ...errors import cause_of, warn_of_fallback
from ...kernels.call import Call, layout_of
from ...kernels.launch_plan import Given, LaunchPlan, Number, Stride, TensorRef, Unspecialised
from ...torch_private.cpp_wrapper import WrapperCall, WrapperInput, size_at
from .. import dispatch
from ..executor import built_kernels, check_devices
from ..shortcuts import Invocation, Request

# These keep packaging within minutes.
_MOST_VALUES, _MOST_CASES = 2**18, 2**12
_LEAST_TRACED = 2  # torch reports no lower bound than this, though a program may be given zero or one
_ADVICE = "make them static, or give each torch.export.Dim a smaller max"

Point = tuple[int, ...]  # a value for each symbol


class Unpackageable(ValueError):
    """A call cannot be launched from C++."""


class Input(NamedTuple):
    position: int  # among the call's `inputs`
    remainder: int  # of the address that the kernels were built for, modulo 16


class DynamicSize(NamedTuple):
    position: int  # among the call's `sizes`


@dataclass(frozen=True)
class Case:
    plan: LaunchPlan
    kernels: Sequence[Any]  # Triton's, for each step that has one
    inputs: dict[str, Input]  # those that the plan names
    results: dict[str, TensorRef]
    numbers: dict[Number | Stride, int | DynamicSize]


class Cases(NamedTuple):
    cases: list[Case]
    ranges: list[range]  # of the symbols
    chosen: list[int | None]  # the case of each point in the product of the ranges, unless it is no valid call


class _Example(NamedTuple):
    sizes: list[int]
    request: Request
    inputs: dict[str, Input]


class _Sample(NamedTuple):
    """What is kept of the example at a point."""

    point: Point
    sizes: list[int]
    bindings: dict[str, Any]  # the call's, with each tensor's strides in its place

    def integer(self, binding: Number | Stride) -> int:
        if isinstance(binding, Number):
            return self.bindings[binding.name]
        return self.bindings[binding.tensor.name][binding.axis]


def cases_of(call: WrapperCall, invoke: Callable[..., Invocation]) -> Cases:
    if not dispatch.current().runs_kernels(call.device):
        raise Unpackageable(f"there is no kernel for {call.device}; they need Triton and an NVIDIA GPU from sm_80")
    ranges = _ranges(call)
    by_key: dict[Hashable, list[_Sample]] = {}
    for point in itertools.product(*ranges):
        try:
            example = _example(call, invoke, point)
        except (ValueError, ZeroDivisionError) as error:
            if any(size < _LEAST_TRACED for size in point):  # such as no keys at all
                continue
            raise Unpackageable(str(error)) from error
        by_key.setdefault(_key_of(example), []).append(_sample_of(example, point))
        if len(by_key) > _MOST_CASES:
            raise Unpackageable(f"its dynamic sizes need more than {_MOST_CASES:,} launch plans; {_ADVICE}")
    with torch.cuda.device(call.device) if call.device.type == "cuda" else contextlib.nullcontext():
        cases = [_case(call, invoke, samples) for samples in by_key.values()]
    chosen = {sample.point: number for number, samples in enumerate(by_key.values()) for sample in samples}
    return Cases(cases, ranges, [*map(chosen.get, itertools.product(*ranges))])


def _ranges(call: WrapperCall) -> list[range]:
    ranges = []
    for _, least, most in call.symbols:
        if most is None:
            raise Unpackageable("a dynamic size has no bound; make it static, or give its torch.export.Dim a max")
        ranges.append(range(0 if least == _LEAST_TRACED else least, most + 1))
    if (count := math.prod(map(len, ranges))) > _MOST_VALUES:
        raise Unpackageable(f"its dynamic sizes take {count:,} values, and the most is {_MOST_VALUES:,}; {_ADVICE}")
    return ranges


def _example(call: WrapperCall, invoke: Callable[..., Invocation], point: Point) -> _Example:
    symbols = {bounds.symbol: value for bounds, value in zip(call.symbols, point, strict=True)}
    sizes = {size: size_at(size, symbols) for size in call.sizes}
    places: dict[int, Input] = {}

    def value(argument: Any) -> Any:
        match argument:
            case tuple():
                return [*map(value, argument)]
            case sympy.Expr():
                return sizes[argument]
            case torch.device():
                return torch.device("meta")
            case WrapperInput():
                tensor = _on_meta(
                    value(argument.shape), value(argument.strides), value(argument.offset), argument.dtype
                )
                places[id(tensor)] = Input(argument.position, tensor.data_ptr() % 16)
                return tensor
        return argument

    invocation = invoke(**{name: value(argument) for name, argument in call.arguments})
    request = invocation.request()
    named = zip(request.inputs, invocation.inputs, strict=True)
    return _Example([*sizes.values()], request, {name: places[id(x)] for name, x in named if x is not None})


def _on_meta(shape: list[int], strides: list[int], offset: int, dtype: torch.dtype) -> Tensor:
    """Its address is its offset in bytes, so it is aligned as a view of a new buffer would be."""
    if min((offset, *shape, *strides)) < 0:
        raise ValueError(f"a tensor would have the shape {shape}, the strides {strides} and the offset {offset}")
    reach = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + reach + 1, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _key_of(example: _Example) -> Hashable:
    work, _, results = example.request
    return work and work.cache_key(), *map(layout_of, results.values())


def _sample_of(example: _Example, point: Point) -> _Sample:
    given = example.request.call.bindings() if example.request.call else {}
    return _Sample(
        point, example.sizes, {name: x.stride() if isinstance(x, Tensor) else x for name, x in given.items()}
    )


def _case(call: WrapperCall, invoke: Callable[..., Invocation], samples: Sequence[_Sample]) -> Case:
    example = _example(call, invoke, samples[-1].point)
    work = example.request.call
    plan, kernels = (LaunchPlan(()), []) if work is None else _first_that_builds(work, call.device)
    inputs = {x.name: example.inputs[x.name] for x in plan.bindings(Given) if x.name in example.inputs}
    try:
        check_devices({name: call.inputs[x.position].device for name, x in inputs.items()}, call.device)
    except ValueError as error:
        raise Unpackageable(str(error)) from error
    results = {name: TensorRef((*x.shape,), x.stride(), x.dtype) for name, x in example.request.results.items()}
    return Case(plan, kernels, inputs, results, _numbers(plan, samples))


def _first_that_builds(work: dispatch.AnyCall, device: torch.device) -> tuple[LaunchPlan, list[Any]]:
    """In the dispatcher's order, but with no reference to end on."""
    gpu = dispatch.current().gpu_of(device)
    dispatcher = replace(dispatch.current(), gpu_of=lambda _: gpu)
    if type(work) is Call:
        try:
            dispatcher.plan_of(work, gpu)
        except ValueError as error:
            raise Unpackageable(str(error)) from error
    failures: list[tuple[str, Exception]] = []
    for attempt in dispatcher.attempts(work):
        try:
            plan = attempt.launch_plan()
            kernels = built_kernels(plan, work.bindings(), dispatcher.compiler, device)
        except Exception as error:
            failures.append((attempt.name, error))
            continue
        if not all(kernel.launches_directly for kernel in kernels if kernel):
            raise Unpackageable(f"only Triton can launch {attempt.name}; turn off its interpreter and instrumentation")
        for name, failure in failures:
            warn_of_fallback(f"{name} failed to build; packaging {attempt.name}", failure)
        return plan, [kernel and kernel.compiled for kernel in kernels]
    name, failure = failures[0]
    raise Unpackageable(f"{name} failed to build ({cause_of(failure)}), and so did every other") from failure


def _numbers(plan: LaunchPlan, samples: Sequence[_Sample]) -> dict[Number | Stride, int | DynamicSize]:
    """For each integer that the plan takes from its call: a constant or a size that equals it in all the samples."""
    sizes = [*zip(*(sample.sizes for sample in samples), strict=True)]
    of_32_bits = {binding.value for binding in plan.bindings(Unspecialised)}

    def source(binding: Number | Stride) -> int | DynamicSize:
        values = tuple(sample.integer(binding) for sample in samples)
        if binding in of_32_bits and (largest := max(map(abs, values))) >= 2**31:
            raise Unpackageable(f"a size reaches {largest:,}, which does not fit in 32 bits; {_ADVICE}")
        if len({*values}) == 1:
            return values[0]
        if values not in sizes:
            raise Unpackageable(f"its launch plan needs {binding}, which is none of the call's sizes")
        return DynamicSize(sizes.index(values))

    wanted: list[Number | Stride] = [*plan.bindings(Number), *plan.bindings(Stride)]
    return {binding: source(binding) for binding in wanted}
