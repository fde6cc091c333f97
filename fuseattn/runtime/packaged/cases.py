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
from ..bindings import value_of
from ..executor import built_kernels, check_devices
from ..shortcuts import Invocation, Request

# These keep packaging within minutes.
_MOST_VALUES, _MOST_CASES = 2**18, 2**10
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


def cases_of(call: WrapperCall, invoke: Callable[..., Invocation]) -> Cases:
    if not dispatch.current().runs_kernels(call.device):
        raise Unpackageable(f"there is no kernel for {call.device}; they need Triton and an NVIDIA GPU from sm_80")
    ranges = _ranges(call)
    points: dict[Hashable, list[Point]] = {}
    for point in itertools.product(*ranges):
        try:
            example = _example(call, invoke, point)
        except (ValueError, ZeroDivisionError) as error:
            if any(size < _LEAST_TRACED for size in point):  # such as no keys at all
                continue
            raise Unpackageable(str(error)) from error
        points.setdefault(_key_of(example), []).append(point)
        if len(points) > _MOST_CASES:
            raise Unpackageable(f"its dynamic sizes need more than {_MOST_CASES:,} launch plans; {_ADVICE}")
    with torch.cuda.device(call.device) if call.device.type == "cuda" else contextlib.nullcontext():
        cases = [_case(call, invoke, shared) for shared in points.values()]
    chosen = {point: number for number, shared in enumerate(points.values()) for point in shared}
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


def _case(call: WrapperCall, invoke: Callable[..., Invocation], points: Sequence[Point]) -> Case:
    example = _example(call, invoke, points[-1])
    work = example.request.call
    plan, kernels = (LaunchPlan(()), []) if work is None else _first_that_builds(work, call.device)
    inputs = {x.name: example.inputs[x.name] for x in plan.bindings(Given) if x.name in example.inputs}
    try:
        check_devices({name: call.inputs[x.position].device for name, x in inputs.items()}, call.device)
    except ValueError as error:
        raise Unpackageable(str(error)) from error
    results = {name: TensorRef((*x.shape,), x.stride(), x.dtype) for name, x in example.request.results.items()}
    return Case(plan, kernels, inputs, results, _numbers(plan, lambda point: _example(call, invoke, point), points))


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
            raise Unpackageable(f"only Triton can launch {attempt.name}, as under its interpreter or a profiler of its")
        for name, failure in failures:
            warn_of_fallback(f"{name} failed to build; packaging {attempt.name}", failure)
        return plan, [kernel and kernel.compiled for kernel in kernels]
    name, failure = failures[0]
    raise Unpackageable(f"{name} failed to build ({cause_of(failure)}), and so did every other") from failure


def _numbers(
    plan: LaunchPlan, example_at: Callable[[Point], _Example], points: Sequence[Point]
) -> dict[Number | Stride, int | DynamicSize]:
    """For each integer that the plan takes from its call: a constant or a size that equals it at all the points."""
    wanted: list[Number | Stride] = [*plan.bindings(Number), *plan.bindings(Stride)]
    of_32_bits = {binding.value for binding in plan.bindings(Unspecialised)}
    equals: dict[Number | Stride, list[int | DynamicSize]] = {}
    for example in map(example_at, points if wanted else ()):
        assert example.request.call is not None
        given, sizes = example.request.call.bindings(), example.sizes
        for binding in wanted:
            value = value_of(binding, given)
            if not -(2**31) <= value < 2**31 and binding in of_32_bits:
                raise Unpackageable(f"a size reaches {value:,}, which does not fit in 32 bits; {_ADVICE}")
            if binding not in equals:
                equals[binding] = [value, *map(DynamicSize, range(len(sizes)))]
            equals[binding] = [x for x in equals[binding] if value == (x if isinstance(x, int) else sizes[x.position])]
    if unknown := [binding for binding, found in equals.items() if not found]:
        raise Unpackageable(f"its launch plan needs {unknown[0]}, which is none of the call's sizes")
    return {binding: found[0] for binding, found in equals.items()}
