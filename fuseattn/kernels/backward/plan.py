"""The steps that every backward family takes: schedules and row statistics first, and sums over splits last."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...cost.problem import ceil_div, power_of_two
from ...ir.training import needs_row_origin
from ..codegen.contract import BackwardFacts, Source
from ..codegen.gradient_source import gradient_source
from ..common.signature import Operand, ScheduleTable
from ..common.site_plan import SiteArguments, schedule_table, site_arguments
from ..launch_plan import Buffer, Constants, TensorRef
from ..plan_builder import PlanBuilder
from .arguments import COUNTERS, Heads, QueryShape, RowGrid, SplitGrid, Walks
from .call import Backward
from .config import SCHEDULE_TILE, BackwardConfig, Tiling
from .row_layout import row_words
from .schedule_plan import Schedules, is_masked, schedules_of

_ROW_ELEMENTS = 4096  # for each program that prepares rows
_SUMMED_ELEMENTS = 1024  # for each program that sums splits. They are used where the keys are few
_DELTA_TILINGS = {2: Tiling(64, 32, 4, 1), 4: Tiling(16, 16, 4, 1)}  # by the bytes of V's type. Both fit any GPU
_SCANNED_ROWS = 1024
_SQUARE = 64 * 64  # of `dq_accum`


@dataclass(frozen=True)
class BackwardPass:
    """A plan so far, and what its first steps leave for the others."""

    plan: PlanBuilder
    call: Backward
    config: BackwardConfig
    heads: Heads
    site: SiteArguments
    schedules: Schedules | None
    grid: RowGrid
    row_stats: Buffer
    counters: Buffer

    @property
    def operands(self) -> list[Operand]:
        return [self.plan.operand(name) for name in ("q", "k", "v", "d_out")]

    @property
    def portable_source(self) -> Source[BackwardFacts]:
        return gradient_source(self.call.forward.spec, self.site.setting)

    @property
    def keys_to_visit(self) -> ScheduleTable:
        return schedule_table(self.plan, self.schedules.by_query if self.schedules else None)

    @property
    def queries_to_visit(self) -> ScheduleTable:
        return schedule_table(self.plan, self.schedules.by_key if self.schedules else None)

    def walks(self, tiling: Tiling) -> Walks:
        return Walks(
            **vars(self.heads),
            owned=tiling.owned,
            step=tiling.step,
            masks=is_masked(self.call.forward),
            heads=self.grid.groups // self.config.group_splits,
            query_splits=self.config.query_splits,
        )

    def options(self, tiling: Tiling) -> dict[str, Any]:
        contracts = self.call.forward.contracts
        return {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": contracts}


def begin(call: Backward, config: BackwardConfig) -> BackwardPass:
    """With the steps that fill the distance table and scan the mask, where the site needs them."""
    plan, forward = PlanBuilder(call.bindings()), call.forward
    batch, heads, groups, queries, _ = forward.q.shape
    overhangs = any(length % SCHEDULE_TILE for length in (queries, forward.k.shape[3]))
    site = site_arguments(plan, forward, overhangs)
    schedules = schedules_of(plan, forward, config)
    key_size, value_size = forward.k.shape[4], forward.v.shape[4]
    sizes = key_size, power_of_two(key_size), value_size, power_of_two(value_size)
    words = row_words(forward.spec) + (not needs_row_origin(forward.spec))
    grid = RowGrid(heads, groups, ceil_div(queries, SCHEDULE_TILE) * SCHEDULE_TILE, words)
    return BackwardPass(
        plan,
        call,
        config,
        Heads(overhangs, schedules is not None, *sizes, forward.precision),
        site,
        schedules,
        grid,
        row_stats=plan.buffer("row_stats", (batch, heads, groups, words, grid.padded_queries), torch.float32),
        counters=plan.buffer("counters", (COUNTERS,), torch.int32),
    )


def prepare_rows(run: BackwardPass, source: Source[BackwardFacts], width: int, zeroed: TensorRef | None = None) -> None:
    """Fills `row_stats` and any pending schedules, and zeroes the counters and a dense tensor.

    That tensor has at most `width` elements for each query.
    """
    plan, forward = run.plan, run.call.forward
    rows, lists = min(64, _ROW_ELEMENTS // width), run.schedules.pending if run.schedules else None
    plan.launch(
        f"{__package__}.row_stats:fuseattn_backward_row_stats",
        math.prod(forward.q.shape[:3]) * run.grid.padded_queries // rows + (lists.programs if lists else 0),
        *map(plan.optional_operand, ("out", "d_out", "row_out", "d_sum")),
        run.row_stats,
        zeroed,
        math.prod(zeroed.shape) if zeroed else None,
        run.counters,
        lists,
        run.grid,
        run.site.captured,
        source,
        rows,
        width,
        forward.precision,
    )
    if run.site.setting.half and forward.spec.has_softmax:
        _recompute_delta(run)


def _recompute_delta(run: BackwardPass) -> None:
    plan, queries = run.plan, run.call.forward.q.shape[3]
    tiling = _DELTA_TILINGS[run.call.forward.v.element_size()]
    always = any("key" not in load.reads for load in run.call.learned)
    rows = tiling.owned if always else min(_SCANNED_ROWS, power_of_two(queries, tiling.owned))
    grid = run.grid._replace(tiles=ceil_div(queries, rows))
    plan.launch(
        f"{__package__}.delta:fuseattn_backward_delta",
        math.prod(run.call.forward.q.shape[:3]) * grid.tiles,
        *run.operands,
        *map(plan.optional_operand, ("row_out", "d_sum")),
        run.row_stats,
        run.counters,
        grid,
        run.site.captured,
        run.keys_to_visit,
        run.portable_source,
        Constants(run.walks(tiling)),
        rows,
        always,
        num_stages=1 + always,
    )


def dq_accum_of(run: BackwardPass, width: int) -> Buffer:
    return run.plan.buffer("dq_accum", (*run.call.forward.q.shape[:3], run.grid.padded_queries, width), torch.float32)


def narrow(run: BackwardPass, dq_accum: Buffer, of_hopper: bool) -> None:
    run.plan.launch(
        f"{__package__}.dq_accum:fuseattn_backward_narrow",
        math.prod(dq_accum.shape) // _SQUARE,
        dq_accum,
        run.plan.operand("d_q"),
        run.grid,
        QueryShape(*run.call.forward.q.shape[3:]),
        run.portable_source.facts.factor,
        dq_accum.shape[-1],
        of_hopper,
    )


def target_of(run: BackwardPass, name: str) -> TensorRef:
    """What the kernel writes for "k" or "v": the gradient itself, or a part of it from each split."""
    operand = run.plan.given(name)
    if run.config.splits > 1:
        shape = (*operand.shape[:2], run.config.splits, *operand.shape[3:])
        return run.plan.buffer(f"d_{name}_parts", shape, torch.float32)
    if run.plan.has(f"d_{name}"):
        return run.plan.given(f"d_{name}")
    return run.plan.buffer(f"unwanted_d_{name}", operand.shape, operand.dtype)


def sum_splits(run: BackwardPass, targets: Mapping[str, TensorRef]) -> None:
    """`targets` holds those of "k", of "v" or of both."""
    plan, forward = run.plan, run.call.forward
    wanted = [name for name in targets if plan.has(f"d_{name}")]
    if run.config.splits == 1 or not wanted:
        return
    operands = [
        plan.operand(x) if name in wanted else None for name in "kv" for x in (targets.get(name, ""), f"d_{name}")
    ]
    (batch, heads, _, keys, key_size), value_size = forward.k.shape, forward.v.shape[4]
    width = power_of_two(max(key_size, value_size))
    rows = max(1, _SUMMED_ELEMENTS // width)
    grid = SplitGrid(heads, ceil_div(keys, rows), run.config.splits, keys, key_size, value_size)
    kernel = f"{__package__}.splits:fuseattn_backward_sum_splits"
    plan.launch(kernel, batch * heads * grid.tiles, *operands, grid, rows, width)
