"""The launch plan of the decode kernel. The latent family divides and merges its work in the same way."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ....cost.describe import unequal_sequences
from ....cost.gpus import Gpu
from ....cost.problem import ceil_div, power_of_two
from ...call import Call
from ...codegen.contract import ForwardFacts, Source
from ...codegen.source import site_source
from ...common.site_plan import given_schedule, site_arguments
from ...devices import INTERPRETING
from ...launch_plan import Constants, LaunchPlan, Unspecialised
from ...plan_builder import PlanBuilder
from ..prefill.arguments import Tiles
from ..prefill.plan import compile_options, copy_result, tiles_of
from .arguments import DecodeGrid, Partial
from .config import DecodeConfig


def launch_plan(config: DecodeConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan = PlanBuilder(call.bindings(), call.dynamic_kv_len)
    overlaps = gpu.capability >= (9, 0) and not INTERPRETING
    split = split_keys(plan, config, call, replace(tiles_of(config, call), overlap_launch=overlaps))
    kernel, operands = f"{__package__}.kernel:fuseattn_decode", map(plan.operand, ("q", "k", "v"))
    plan.launch(kernel, split.programs, *operands, *split.arguments(), **compile_options(config, call))
    split.merge()
    return plan.finish()


_MERGED_ELEMENTS = 2**15  # that a merging program holds at once: all parts of a narrow head


@dataclass(frozen=True)
class Split:
    """A call's keys, divided among programs."""

    plan: PlanBuilder
    programs: int
    rows: int  # of the result
    tiles: Tiles
    partial: Partial
    grid: DecodeGrid
    captured: tuple[Any, ...]
    site: Source[ForwardFacts]

    def arguments(self) -> tuple[Any, ...]:
        """Those of the kernel that follow Q, K and V."""
        tiles = replace(self.tiles, merge_parts=min(1, self.tiles.merge_parts))  # only the merge needs their number
        return *self._shared(), given_schedule(self.plan), self.site, Constants(tiles)

    def merge(self) -> None:
        """Adds the steps that follow the kernel."""
        tiles = self.tiles
        if tiles.merge_parts:
            # With stream-K most rows need no merge, and small programs find that out sooner.
            warps = 1 if tiles.stream_k_sequences else min(8, max(1, tiles.merge_parts * tiles.value_width // 1024))
            kernel, arguments = f"{__package__}.kernel:fuseattn_merge", (*self._shared(), self.site, Constants(tiles))
            self.plan.launch(kernel, self.rows, *arguments, num_warps=warps, launch_pdl=tiles.overlap_launch)
        copy_result(self.plan)

    def _shared(self) -> tuple[Any, ...]:
        return self.plan.operand("out"), self.plan.operand("row_out"), self.partial, self.grid, self.captured


def split_keys(plan: PlanBuilder, config: DecodeConfig, call: Call, unsplit: Tiles, gathers: bool = False) -> Split:
    batch, heads, groups, queries, _ = call.q.shape
    rows, row_tiles = batch * heads * groups * queries, ceil_div(queries * config.packed, config.rows)
    if config.stream_k:
        sequences = unequal_sequences(call.spec, batch, heads)
        division, programs_each = [config.stream_k, sequences], config.stream_k
        slots, parts = rows // sequences * (config.stream_k + sequences), max(2, min(16, 2048 // unsplit.value_width))
    else:
        sequences, division, programs_each = batch, [config.splits], batch * config.splits
        slots, parts = rows * config.splits, power_of_two(config.splits, 16 if call.dynamic_kv_len else 2)
    merges = config.splits > 1 or config.stream_k > 0
    tiles = replace(
        unsplit,
        packed=config.packed,
        merge_parts=min(parts, _MERGED_ELEMENTS // unsplit.value_width) if merges else 0,
        stream_k_sequences=power_of_two(sequences, 32) if config.stream_k else 0,
        heads_are_sequences=sequences > batch,
        overlap_launch=merges and unsplit.overlap_launch,
    )
    partial = Partial(0)
    if merges:
        partial = Partial(
            plan.buffer("partial_weighted", (slots, tiles.value_width), torch.float32),
            plan.buffer("partial_max_and_sum", (slots, 2), torch.float32),
            plan.buffer("partial_first_and_last", (rows, 2), torch.int32) if config.stream_k else None,
        )
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    return Split(
        plan,
        programs=batch * heads // sequences * (groups // config.packed) * row_tiles * programs_each,
        rows=rows,
        tiles=tiles,
        partial=partial,
        grid=DecodeGrid(heads, groups, row_tiles, *(map(Unspecialised, division) if call.dynamic_kv_len else division)),
        captured=site.captured,
        site=site_source(call.spec, replace(site.setting, gathers=gathers)),
    )
