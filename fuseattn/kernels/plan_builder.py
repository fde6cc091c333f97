"""Collects the steps of a `LaunchPlan`, for an example of the calls that it will serve."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .common.signature import Operand
from .launch_plan import Buffer, Given, KernelStep, LaunchPlan, Step, Stride, TensorRef, TorchStep, View


class PlanBuilder:
    def __init__(self, example: Mapping[str, Any], dynamic_kv_len: bool = False) -> None:
        """`example` is a call's `bindings`. With a `dynamic_kv_len`, other calls have other lengths and strides."""
        self.example, self.dynamic_kv_len = example, dynamic_kv_len
        self._steps: list[Step] = []
        self._names = set(example)

    def given(self, name: str) -> Given:
        tensor = self.example[name]
        return Given(tuple(tensor.shape), tensor.stride(), tensor.dtype, name)

    def has(self, name: str) -> bool:
        return self.example.get(name) is not None

    def given_view(self, name: str, view: Tensor) -> View:
        """`view` is one of the example's tensor of that name."""
        offset = int(view.storage_offset() - self.example[name].storage_offset())
        return View(tuple(view.shape), view.stride(), view.dtype, self.given(name), offset)

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """A new one, whatever its name."""
        numbered = (f"{name}_{n}" for n in itertools.count(2))
        name = next(free for free in itertools.chain([name], numbered) if free not in self._names)
        self._names.add(name)
        return Buffer(tuple(shape), contiguous_strides(shape), dtype, name)

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        self.run(Tensor.zero_, buffer := self.buffer(name, shape, dtype))
        return buffer

    def strides(self, tensor: TensorRef) -> tuple[int | Stride, ...]:
        if self.dynamic_kv_len and isinstance(tensor, Given):
            return tuple(Stride(tensor, axis) for axis in range(len(tensor.shape)))
        return tensor.strides

    def operand(self, tensor: TensorRef | str) -> Operand:
        tensor = self.given(tensor) if isinstance(tensor, str) else tensor
        batch, head, group, row, feature = self.strides(tensor)
        in_eights = not self.dynamic_kv_len and _is_in_eights(tensor)
        return Operand(tensor, batch, head, group, row, feature, 1 if in_eights else None)

    def optional_operand(self, name: str) -> Operand | None:
        return self.operand(name) if self.has(name) else None

    def launch(self, kernel: str, grid: int | tuple[int, int], *args: Any, **options: Any) -> None:
        programs = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)
        self._steps.append(KernelStep(kernel, programs, args, tuple(options.items())))

    def run(self, function: Callable[..., Any], *args: Any) -> None:
        self._steps.append(TorchStep(function, args))

    def finish(self) -> LaunchPlan:
        return LaunchPlan(tuple(self._steps))


def _is_in_eights(tensor: TensorRef) -> bool:
    """Whether its rows are aligned to eight elements, and Triton would not see that."""
    *strides, feature_stride = tensor.strides
    stepped = (stride for stride, size in zip(strides, tensor.shape, strict=False) if size > 1)
    is_aligned = feature_stride == 1 and math.gcd(tensor.shape[4], *stepped) % 8 == 0
    return is_aligned and math.gcd(tensor.shape[4], *strides) % 16 != 0


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view(tensor: TensorRef, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0) -> View:
    """As `as_strided` gives, but from the tensor's own first element. It is contiguous unless given strides."""
    base, start = (tensor.base, tensor.offset) if isinstance(tensor, View) else (tensor, 0)
    assert isinstance(base, (Given, Buffer))
    return View(tuple(shape), tuple(strides or contiguous_strides(shape)), tensor.dtype, base, start + offset)
