"""A compiled kernel's parameters as the driver takes them, from the bindings of its step."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..kernels.common.signature import plain
from ..kernels.launch_plan import Buffer, Descriptor, Given, KernelStep, TensorRef, Unspecialised, View
from .cuda_driver import TENSOR_MAP_BYTES, TensorMapLayout

POINTER, TENSOR_MAP = "Q", f"{TENSOR_MAP_BYTES}s"
_NUMBERS = {"i32": "i", "i64": "q", "u64": "Q", "fp32": "f"}
_SCRATCH_POINTERS = 2  # that Triton adds to every kernel
_DATA_TYPES_ON_THE_HOST = {8: 10, 9: 8, 10: 9}  # Triton's metadata numbers three of them as PTX does
_DECLARATION = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,)\[]*(?:\[(\d+)\])?")


class TensorMap(NamedTuple):
    tensor: Any  # a binding
    layout: TensorMapLayout


class Parameter(NamedTuple):
    code: str  # of its type, for `struct`
    value: Any  # a number, a `TensorMap`, or the binding of a tensor or a number


def parameters_of(step: KernelStep, compiled: Any) -> list[Parameter]:
    """Triton flattens tuples, drops what it made a constant, and follows a tensor map with its shape and strides."""
    descriptors = iter(compiled.metadata.tensordesc_meta or ())
    found = []
    for binding, kind in _leaves(step.args, tuple(compiled.src.signature.values())):
        if isinstance(binding, Descriptor):
            found.append(Parameter(TENSOR_MAP, TensorMap(binding.tensor, _layout(binding, next(descriptors)))))
            found += [Parameter("i", size) for size in binding.tensor.shape]
            found += [Parameter("q", stride) for stride in binding.tensor.strides]
        elif kind != "constexpr":
            value = binding.value if isinstance(binding, Unspecialised) else binding
            found.append(Parameter(POINTER if kind.startswith("*") else _NUMBERS[kind], value))
    return found + [Parameter(POINTER, 0)] * _SCRATCH_POINTERS


def place_of(tensor: TensorRef) -> tuple[Given | Buffer, int]:
    """It starts so many bytes after the first element of that tensor."""
    base, offset = (tensor.base, tensor.offset * tensor.dtype.itemsize) if isinstance(tensor, View) else (tensor, 0)
    assert isinstance(base, (Given, Buffer))
    return base, offset


def _leaves(binding: Any, kind: Any) -> Iterator[tuple[Any, str]]:
    if not isinstance(kind, tuple):
        yield binding, kind
        return
    # Only an argument that is a tuple loses its Nones, and then it is the shorter for that.
    for pair in zip(binding if len(binding) == len(kind) else plain(binding), kind, strict=True):
        yield from _leaves(*pair)


def _layout(descriptor: Descriptor, metadata: Mapping[str, Any]) -> TensorMapLayout:
    return TensorMapLayout(
        data_type=_DATA_TYPES_ON_THE_HOST.get(metadata["elem_type"], metadata["elem_type"]),
        swizzle=metadata["swizzle"],
        shape=descriptor.tensor.shape[::-1],
        byte_strides=tuple(stride * metadata["elem_size"] for stride in reversed(descriptor.tensor.strides)),
        box=tuple(reversed(metadata["block_size"])),
    )


def are_declared(parameters: list[Parameter], ptx: str) -> bool:
    """Whether the kernel's entry has parameters of just these sizes."""
    start = ptx.index(".entry")
    declared = _DECLARATION.findall(ptx, start, ptx.index(")", start))
    return [int(bits) // 8 * int(count or 1) for bits, count in declared] == [
        struct.calcsize(p.code) for p in parameters
    ]
