"""The calls that forward kernels serve: an attention, its weights or tangent, a relative shift, and a mask's scan.

Every kind of call has a `device`, `bindings` that name its arguments for a `LaunchPlan`, and a `cache_key`. Calls with
equal keys share a plan.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..cost.problem import power_of_two
from ..ir.analysis.masks import Mask
from ..ir.evaluate import Captured
from ..ir.expr import INDEX_LIMIT, walk
from ..ir.policy import STEP_QUERIES, Policy
from ..ir.spec import Spec
from ..ir.training import is_core
from .devices import INTERPRETING

_LEAST_PLANNED_KEYS = 256


@dataclass(frozen=True)
class Schedule:
    table: Tensor  # see `common/schedule.py`; an axis that the mask ignores has size one
    rows: int
    keys: int


@dataclass(frozen=True)
class Call:
    spec: Spec
    policy: Policy
    q: Tensor  # (batch, head, group, query, feature)
    k: Tensor  # (batch, head, 1, key, feature)
    v: Tensor  # (batch, head, 1, key, feature)
    captured: Captured
    out: Tensor  # (batch, head, group, query, feature)
    row_out: Tensor  # (batch, head, group, query, row output)
    schedule: Schedule | None = None
    copy: Tensor | None = None  # takes the result too, and is laid out like `out`

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def dynamic_kv_len(self) -> bool:
        """Whether it is a step over a growing cache. One decode plan then serves a range of lengths."""
        return self.policy.dynamic_kv_len and self.q.shape[3] <= STEP_QUERIES

    @property
    def variant(self) -> str | None:
        """The one that it must have."""
        return "decode" if self.dynamic_kv_len else self.policy.variant

    @property
    def planned_keys(self) -> int:
        """The most keys of any call that shares its plan."""
        return power_of_two(self.k.shape[3], _LEAST_PLANNED_KEYS) if self.dynamic_kv_len else self.k.shape[3]

    @property
    def autotunes(self) -> bool:
        """Plans sum in different orders, so a deterministic run must not let a clock choose one."""
        return self.policy.autotune and not torch.are_deterministic_algorithms_enabled()

    @property
    def precision(self) -> str:
        """How float32 operands are multiplied: in "tf32", in "bf16x6", or by the interpreter as "ieee"."""
        if self.spec.tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            lengths = (self.q.shape[3], self.k.shape[3]) * is_core(self.spec)  # only the backward tiles shrink to them
            if min(self.k.shape[4], self.v.shape[4], *lengths) > 16:  # or the tiles would meet `miscompiles.py`
                return "tf32"
        return "ieee" if INTERPRETING else "bf16x6"

    @property
    def contracts(self) -> bool:
        """Whether the compiler may join a product and a sum.

        It decides that anew in each kernel, and in float32 the backward pass must find the forward's scores to the bit.
        """
        return self.q.element_size() == 2

    def bindings(self) -> dict[str, Any]:
        operands = {"q": self.q, "k": self.k, "v": self.v, "out": self.out, "row_out": self.row_out, "copy": self.copy}
        schedule = self.schedule.table if self.schedule else None
        return {**operands, "schedule": schedule, "keys": self.k.shape[3], **_captured_bindings(self.captured)}

    def cache_key(self) -> Hashable:
        settings = self.spec, self.policy, self.device, self.precision, torch.are_deterministic_algorithms_enabled()
        tensors = (self.q, self.k, self.v, *self.captured.tensors)
        tile = self.schedule and (self.schedule.rows, self.schedule.keys)
        if self.dynamic_kv_len:
            sizes = self.q.shape, self.planned_keys, self.v.shape[4]
            table = self.schedule and _alignment_of(self.schedule.table)
            return settings, tile, table, sizes, *map(_alignment_of, tensors)
        table = self.schedule and layout_of(self.schedule.table)
        return settings, tile, table, self.copy is None, *self.captured.scalars, *map(layout_of, tensors)


@dataclass(frozen=True)
class Matrix(Call):
    """A call that stores the weights of a spec with no softmax. `out` has a column for each key, and `v` is K."""

    def cache_key(self) -> Hashable:
        return Matrix, super().cache_key()


@dataclass(frozen=True)
class Shifted(Call):
    """A call that stores q[i] . k[first + j - i] at (i, j) of `out`, or zero where K has no such row."""

    @property
    def first(self) -> int:
        return self.captured.scalars[0]

    def cache_key(self) -> Hashable:
        return Shifted, super().cache_key()


@dataclass(frozen=True, kw_only=True)
class Tangent(Call):
    """The forward-mode derivative of a core. `out` takes the tangent of its result, and `row_out` that of its sum."""

    primal: Tensor  # the core's result
    statistics: Tensor
    d_q: Tensor
    d_k: Tensor
    d_v: Tensor
    slots: tuple[tuple[int, int], ...]  # of each captured tensor that has a tangent, and of that tangent

    @property
    def further_operands(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("primal", "statistics", "d_q", "d_k", "d_v")}

    def bindings(self) -> dict[str, Any]:
        return super().bindings() | self.further_operands

    def cache_key(self) -> Hashable:
        return Tangent, super().cache_key(), self.slots, *map(layout_of, self.further_operands.values())


@dataclass(frozen=True)
class Scan:
    """A call that fills the table of a `Schedule`."""

    mask: Mask
    lengths: tuple[int, int]  # of the queries and the keys
    tile: tuple[int, int]
    captured: Captured
    table: Tensor  # contiguous

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def dynamic_kv_len(self) -> bool:
        """Whether one plan serves all lengths that have as many tiles."""
        return self.lengths[0] <= STEP_QUERIES and _has_dynamic_keys(self.mask)

    def bindings(self) -> dict[str, Any]:
        return {"table": self.table, "keys": self.lengths[1], **_captured_bindings(self.captured)}

    def cache_key(self) -> Hashable:
        settings = self.mask, self.device, self.tile, self.table.shape, self.lengths[0]
        if self.dynamic_kv_len:
            return settings, *map(_alignment_of, self.captured.tensors)
        return settings, self.lengths[1], *self.captured.scalars, *map(layout_of, self.captured.tensors)


@functools.lru_cache(maxsize=1024)
def _has_dynamic_keys(mask: Mask) -> bool:
    return any(expr.op == "key" and expr.extent == INDEX_LIMIT for expr in walk(*mask.roots))


def slot_names(tensors: Sized) -> list[str]:
    return [f"tensor{slot}" for slot in range(len(tensors))]


def _captured_bindings(captured: Captured) -> dict[str, Any]:
    tensors: dict[str, Any] = dict(zip(slot_names(captured.tensors), captured.tensors, strict=True))
    return tensors | {f"scalar{slot}": scalar for slot, scalar in enumerate(captured.scalars)}


def layout_of(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16, tensor.get_device()


def _alignment_of(tensor: Tensor) -> Hashable:
    return _stride_classes(tensor.stride()), tensor.dtype, tensor.data_ptr() % 16, tensor.get_device()


@functools.lru_cache(maxsize=64)
def _stride_classes(strides: tuple[int, ...]) -> bytes:
    """What Triton specialises a kernel on."""
    return bytes((n == 1) + 2 * (n % 16 == 0) + 4 * (n < 2**31) for n in strides)
