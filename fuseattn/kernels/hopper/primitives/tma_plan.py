"""What the Hopper families' plans share. Needs no Triton."""

from __future__ import annotations

from collections.abc import Sequence

from ....cost.gpus import Gpu
from ....cost.problem import Problem
from ....ir.analysis.scores import matrix_load
from ....ir.expr import find
from ....ir.spec import Spec
from ...call import Call
from ...common.layouts import staged_matrices
from ...common.tma_plan import descriptor
from ...launch_plan import Descriptor, TensorRef
from ...plan_builder import PlanBuilder

WARPGROUP_ROWS = 64


def takes_hopper(problem: Problem, gpu: Gpu) -> bool:
    """What every Hopper family asks of a problem."""
    has_gluon = gpu.capability == (9, 0) and not problem.is_interpreted
    return has_gluon and problem.itemsize == 2 and problem.tma and not problem.is_wide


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
