"""The step that fills a distance table."""

from __future__ import annotations

import math

import torch

from ...cost.problem import ceil_div
from ...ir.expr import Expr
from ..call import Call
from ..codegen.source import table_source
from ..launch_plan import Buffer, Unspecialised
from ..plan_builder import PlanBuilder
from .captured_plan import CapturedRefs
from .layouts import sizes_read
from .signature import DISTANCE_BLOCK, Grid


def distance_table(plan: PlanBuilder, call: Call, function: Expr, captures: CapturedRefs) -> Buffer:
    """In whole blocks, so that its strides are the same for every length that shares the plan."""
    batch, heads, groups = sizes_read(call.q.shape, function)
    blocks = ceil_div(call.q.shape[3] + call.planned_keys - 1, DISTANCE_BLOCK)
    table = plan.buffer("distance_table", (batch, heads, groups, blocks * DISTANCE_BLOCK), torch.float32)
    plan.launch(
        f"{__package__}.distance_table:fuseattn_tabulate",
        math.prod((batch, heads, groups, blocks)),
        table,
        Grid(heads, groups, Unspecialised(blocks) if plan.dynamic_kv_len else blocks),
        captures.read_by([function]).argument(call.q.shape[3], call.k.shape[3], 1),
        table_source(function, captures.signature),
    )
    return table
