"""The parts of a launch plan that serve Hopper's copy engine, TMA. Needs no Triton."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....ir.analysis.scores import matrix_load
from ....ir.expr import find
from ....ir.spec import Spec
from ...call import Call
from ...common.layouts import readable_by_tma, staged_matrices
from ...launch_plan import Descriptor, TensorRef
from ...plan_builder import PlanBuilder, view

WARPGROUP_ROWS = 64


def takes_hopper(problem: Problem, gpu: Gpu) -> bool:
    """What every Hopper family asks of a problem."""
    return gpu.capability == (9, 0) and problem.itemsize == 2 and problem.tma and not problem.is_wide


def fetchable(plan: PlanBuilder, name: str) -> TensorRef:
    """The call's tensor, or a contiguous copy of it if TMA cannot read it."""
    given = plan.given(name)
    if readable_by_tma(plan.example[name]):
        return given
    plan.run(Tensor.copy_, copy := plan.buffer(f"contiguous_{name}", given.shape, given.dtype), given)
    return copy


def descriptor(tensor: TensorRef, rows: int, columns: int) -> Descriptor:
    """For tiles of a tensor shaped (batch, head, group, row, column)."""
    # The stride of an axis of size one is arbitrary, but TMA still wants it aligned.
    strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:4], tensor.strides, strict=False)]
    return Descriptor(view(tensor, tensor.shape, (*strides, 1)), (1, 1, 1, rows, columns))


def chunk_descriptors(tensor: TensorRef | None, rows: int, chunks: Sequence[int]) -> list[Descriptor | None]:
    """Always two, for the one or two chunks of a head's features."""
    described: list[Descriptor | None] = [descriptor(tensor, rows, columns) for columns in chunks] if tensor else []
    return described + [None] * (2 - len(described))


def staged_descriptor(plan: PlanBuilder, call: Call, rows: int, keys: int) -> Descriptor:
    """For the score's matrix of biases, or its mask."""
    load = matrix_load(call.spec.score)
    assert load is not None
    return descriptor(plan.given_view(f"tensor{load.slot}", staged_matrices(call)), rows, keys)


def batch_shares_a_matrix(spec: Spec) -> bool:
    loads = find(spec.score, lambda expr: expr.op == "load")
    return any({"head", "query", "key"} <= load.reads and "batch" not in load.reads for load in loads)
