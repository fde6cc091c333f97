"""Every import from Gluon, which is experimental and may move, and what Triton 3.6 lacks.

Triton's cache does not notice changes to the plain Python in this file. Clear it after making one.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from triton._C.libtriton import ir
from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.core import _aggregate
from typing_extensions import dataclass_transform

barrier = getattr(gl, "thread_barrier", None) or gl.barrier  # renamed after Triton 3.6

_Class = TypeVar("_Class", bound=type)


@dataclass_transform()
def aggregate(cls: _Class) -> _Class:
    """A frozen dataclass for device code, whose methods are `jit` functions. A field may be None.

    Use it for what holds a constexpr or None, or enters `warp_specialize`, and a `NamedTuple` for other state. Triton
    3.6 turns the constants of a tuple into tensors, cannot return one that holds None, and drops its names at
    `warp_specialize` unless an aggregate holds it.
    """
    fields = list(cls.__annotations__)

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in [*zip(fields[: len(args)], args, strict=True), *kwargs.items()]:
            setattr(self, name, value if isinstance(value, gl.base_value) else gl.constexpr(value))

    vars(initialise)["__triton_builtin__"] = True
    # Triton would check each value against its annotation, but on the device a `NamedTuple` is a `gl.tuple`.
    members = {"__init__": initialise, "__annotations__": dict.fromkeys(fields, gl.base_value)}
    return _aggregate(type(cls.__name__, (), {**vars(cls), **members}))


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, gl.tuple) else [value]


def _with_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(value, gl.tuple):
        return next(leaves)
    parts = [_with_leaves(part, leaves) for part in value]
    return gl.tuple(parts, gl.tuple_type([part.type for part in parts], value.type.fields))


@builtin
def await_matmuls(in_flight: int, *values: Any, _semantic: Any = None) -> Any:
    """Waits for all but the latest `in_flight` matmuls, and returns the values: tensors, or tuples of them.

    Pass the results of the matmuls that end, and their operands in registers, which must stay untouched until then.
    Any other value is thereby computed before the wait.
    """
    given = gl.tuple(values)
    done = warpgroup_mma_wait(in_flight, deps=_leaves(given), _semantic=_semantic)
    results = _with_leaves(given, iter(done if isinstance(done, tuple) else [done]))
    return results if len(values) > 1 else results[0]


@builtin
def first_two_swapped(values: gl.tuple, _semantic: Any = None) -> gl.tuple:
    """Joined by `+`, a tuple's constants would become plain numbers, which Triton 3.8 cannot return."""
    first, second, *rest = values
    return gl.tuple([second, first, *rest])


@builtin
def _tma_add(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)  # Triton 3.6 has only the builder's call

__all__ = [
    "TensorDescriptor",
    "aggregate",
    "async_copy",
    "await_matmuls",
    "barrier",
    "constexpr_function",
    "fence_async_shared",
    "first_two_swapped",
    "gl",
    "jit",
    "mbarrier",
    "tma",
    "tma_add",
    "warpgroup_mma",
]
