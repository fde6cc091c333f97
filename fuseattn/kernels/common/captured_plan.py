"""Binds the `captured` argument of generated functions, which `codegen/captured.py` lays out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir.evaluate import Captured
from ...ir.expr import Expr, walk
from ..codegen.captured import Signature
from ..launch_plan import Number, TensorRef, Unspecialised
from ..plan_builder import PlanBuilder


@dataclass(frozen=True)
class CapturedRefs:
    plan: PlanBuilder
    tensors: tuple[TensorRef, ...]
    scalars: tuple[int, ...]  # the example's
    keyed: frozenset[int]  # the slots of the tensors whose strides change as a cache grows, such as masks

    @property
    def signature(self) -> Signature:
        return Signature(len(self.scalars), tuple(len(tensor.shape) for tensor in self.tensors))

    def with_tensors(self, *tensors: TensorRef, is_keyed: bool = False) -> CapturedRefs:
        slots = range(len(self.tensors), len(self.tensors) + len(tensors)) if is_keyed else ()
        return replace(self, tensors=self.tensors + tensors, keyed=self.keyed.union(slots))

    def read_by(self, roots: Sequence[Expr]) -> CapturedRefs:
        keyed = (expr.slot for expr in walk(*roots) if expr.op == "load" and "key" in expr.reads)
        return replace(self, keyed=frozenset(keyed))

    def argument(self, queries: int, keys: int, features: int) -> tuple[Any, ...]:
        tensors = [part for slot, tensor in enumerate(self.tensors) for part in (tensor, *self._strides(slot))]
        if not self.plan.dynamic_kv_len:
            return queries, keys, features, *self.scalars, *tensors
        scalars = (Unspecialised(Number(f"scalar{slot}")) for slot in range(len(self.scalars)))
        return queries, Unspecialised(Number("keys")), features, *scalars, *tensors

    def _strides(self, slot: int) -> Sequence[Any]:
        tensor, strides = self.tensors[slot], self.plan.strides(self.tensors[slot])
        if not (self.plan.dynamic_kv_len and slot in self.keyed):
            return strides
        # A stride of one stays a constant. The call's key tells it from the others, and from those of 64 bits.
        pairs = zip(strides, tensor.strides, strict=True)
        return [Unspecialised(stride) if 1 != example < 2**31 else stride for stride, example in pairs]


def given_captures(plan: PlanBuilder, captured: Captured, roots: Sequence[Expr]) -> CapturedRefs:
    """The call's own tensors and scalars, as these expressions read them."""
    tensors = tuple(plan.given(f"tensor{slot}") for slot in range(len(captured.tensors)))
    return CapturedRefs(plan, tensors, tuple(captured.scalars), frozenset()).read_by(roots)
