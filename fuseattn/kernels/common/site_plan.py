"""The arguments through which a kernel reaches its site: generated functions, what they capture, and the schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...ir.analysis.scores import distance_function
from ...ir.dtypes import FROM_TORCH
from ...ir.expr import Expr
from ..call import Call
from ..codegen.source import Setting
from ..launch_plan import TensorRef, Unspecialised
from ..plan_builder import PlanBuilder
from .captured_plan import given_captures
from .distance_table_plan import distance_table
from .signature import ScheduleTable


@dataclass(frozen=True)
class SiteArguments:
    captured: tuple[Any, ...]
    setting: Setting  # for a portable kernel

    def on_hopper(self, staged: Expr | None) -> Setting:
        return replace(self.setting, staged=staged, hopper=True)


def site_arguments(
    plan: PlanBuilder, call: Call, needs_bounds_check: bool, further_tensors: Sequence[TensorRef] = ()
) -> SiteArguments:
    """Adds the step that fills the distance table, if the score has one."""
    captures = given_captures(plan, call.captured, (call.spec.score,)).with_tensors(*further_tensors)
    if function := distance_function(call.spec.score):
        captures = captures.with_tensors(distance_table(plan, call, function, captures), is_keyed=True)
    head_sizes, half = (call.k.shape[4], call.v.shape[4]), call.q.element_size() == 2
    setting = Setting(captures.signature, head_sizes, half, needs_bounds_check, value_dtype=FROM_TORCH[call.v.dtype])
    return SiteArguments(captures.argument(call.q.shape[3], call.k.shape[3], call.v.shape[4]), setting)


class KeyWalk(NamedTuple):
    """The constants that every forward kernel has."""

    rows: int
    keys: int
    needs_bounds_check: bool
    schedule_rows: int
    schedule_keys: int


def key_walk(call: Call, rows: int, keys: int) -> KeyWalk:
    schedule_rows, schedule_keys = (call.schedule.rows, call.schedule.keys) if call.schedule else (0, 0)
    overhangs = call.dynamic_kv_len or call.k.shape[3] % (schedule_keys or keys) != 0
    return KeyWalk(rows, keys, overhangs, schedule_rows, schedule_keys)


def given_schedule(plan: PlanBuilder) -> ScheduleTable:
    return schedule_table(plan, plan.given("schedule") if plan.has("schedule") else None)


def schedule_table(plan: PlanBuilder, table: TensorRef | None) -> ScheduleTable:
    if table is None:
        return ScheduleTable(0)
    strides = broadcast_strides(plan, table)[:4]
    return ScheduleTable(table, *(map(Unspecialised, strides) if plan.dynamic_kv_len else strides))


def broadcast_strides(plan: PlanBuilder, tensor: TensorRef) -> list[Any]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, plan.strides(tensor), strict=True)]
