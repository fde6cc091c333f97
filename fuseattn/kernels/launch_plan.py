"""What a call runs, as data: buffers, kernels, grids and argument bindings. It holds no tensor and no closure.

An argument of a step is a tuple of arguments, a literal, or a binding:

| Binding | Stands for |
|---|---|
| `Given`, `Buffer`, `View` | A tensor: of the call, of the plan's workspace, or a part of either |
| `Number`, `Stride` | An integer of the call, where one plan serves calls that differ in it |
| `Unspecialised` | An integer that the kernel must not be specialised on |
| `Descriptor`, `PlainDescriptor` | A TMA descriptor of a tensor, for Gluon or for plain Triton |
| `Constants` | A frozen dataclass, as one constexpr whose attributes are constexpr too |
| `Source` | Generated functions: see `codegen/contract.py` |
| `WholeCall` | The call itself, for a step that torch runs |
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

_Binding = TypeVar("_Binding")


@dataclass(frozen=True)
class TensorRef:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Given(TensorRef):
    name: str  # in the call's `bindings`


@dataclass(frozen=True)
class Buffer(TensorRef):
    """Contiguous and uninitialised. It lives from the first step that names it to the last."""

    name: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class View(TensorRef):
    base: Given | Buffer  # whose elements have the same size
    offset: int = 0  # in elements, from the first of the base


@dataclass(frozen=True)
class Number:
    name: str  # in the call's `bindings`


@dataclass(frozen=True)
class Stride:
    tensor: Given
    axis: int


@dataclass(frozen=True)
class Unspecialised:
    """Of 32 bits. Triton would else assume that it stays one, or a multiple of 16."""

    value: int | Number | Stride


@dataclass(frozen=True)
class Descriptor:
    tensor: TensorRef
    block: tuple[int, ...]
    swizzled: bool = True  # whether a block lies in shared memory as the tensor cores want it, or plainly


@dataclass(frozen=True)
class PlainDescriptor(Descriptor):
    """The compiler chooses how a block lies in shared memory."""


@dataclass(frozen=True)
class Constants:
    fields: Hashable


@dataclass(frozen=True)
class WholeCall:
    pass


@dataclass(frozen=True)
class KernelStep:
    kernel: str  # "module:function"
    grid: tuple[int, int, int]
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...] = ()  # Triton's, such as `num_warps`

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]


@dataclass(frozen=True)
class TorchStep:
    function: Callable[..., Any]  # one of torch's, or a module's own
    args: tuple[Any, ...]


@dataclass(frozen=True)
class JaxStep:
    """A whole pass on a TPU. JAX's arrays are values, so `ops/tpu/` calls it for its results, and no executor does."""

    function: str  # "module:function". It takes the program, and then the call's arrays
    program: Hashable
    buffers: tuple[Buffer, ...]  # that XLA allocates for it

    @property
    def args(self) -> tuple[Any, ...]:
        return self.program, *self.buffers


Step = KernelStep | TorchStep | JaxStep


@dataclass(frozen=True)
class LaunchPlan:
    steps: tuple[Step, ...]

    def bindings(self, kind: type[_Binding]) -> list[_Binding]:
        """Each of that kind, in the order of first use."""
        return list(dict.fromkeys(x for bindings in self._bindings for x in bindings if isinstance(x, kind)))

    @functools.cached_property
    def _bindings(self) -> list[list[Any]]:
        return [list(_walk(step.args)) for step in self.steps]

    @functools.cached_property
    def lifetimes(self) -> dict[Buffer, range]:
        """The numbers of the steps for which each buffer lives."""
        found: dict[Buffer, range] = {}
        for number, bindings in enumerate(self._bindings):
            for buffer in (x for x in bindings if isinstance(x, Buffer)):
                found[buffer] = range(found[buffer].start if buffer in found else number, number + 1)
        return found

    def allocated_before(self, step: int) -> list[Buffer]:
        return [buffer for buffer, steps in self.lifetimes.items() if steps[0] == step]

    def freed_after(self, step: int) -> list[Buffer]:
        return [buffer for buffer, steps in self.lifetimes.items() if steps[-1] == step]

    @property
    def workspace_bytes(self) -> int:
        """The most that the buffers hold at once."""
        changes = [0] * (len(self.steps) + 1)
        for buffer, steps in self.lifetimes.items():
            changes[steps.start] += buffer.bytes
            changes[steps.stop] -= buffer.bytes
        return max(itertools.accumulate(changes))


def _walk(argument: Any) -> Iterator[Any]:
    match argument:
        case tuple():
            for part in argument:
                if not isinstance(part, int):
                    yield from _walk(part)
        case View(base=inner) | Descriptor(tensor=inner) | Stride(tensor=inner) | Unspecialised(value=inner):
            yield argument
            yield from _walk(inner)
        case _:
            yield argument
