"""The parts of a launch plan that serve the copy engine, TMA. Needs no Triton."""

from __future__ import annotations

from torch import Tensor

from ..launch_plan import Descriptor, TensorRef
from ..plan_builder import PlanBuilder, view
from .layouts import readable_by_tma


def fetchable(plan: PlanBuilder, name: str) -> TensorRef:
    """The call's tensor, or a contiguous copy of it if TMA cannot read it."""
    given = plan.given(name)
    if readable_by_tma(plan.example[name]):
        return given
    plan.run(Tensor.copy_, copy := plan.buffer(f"contiguous_{name}", given.shape, given.dtype), given)
    return copy


def descriptor(tensor: TensorRef, rows: int, columns: int, kind: type[Descriptor] = Descriptor) -> Descriptor:
    """For tiles of a tensor shaped (batch, head, group, row, column)."""
    # The stride of an axis of size one is arbitrary, but TMA still wants it aligned.
    strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:4], tensor.strides, strict=False)]
    return kind(view(tensor, tensor.shape, (*strides, 1)), (1, 1, 1, rows, columns))
