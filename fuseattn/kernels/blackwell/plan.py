"""The launch plan of the Blackwell kernel."""

from __future__ import annotations

import math
from dataclasses import replace

from ...cost.gpus import Gpu
from ...cost.problem import ceil_div
from ..call import Call
from ..codegen.source import site_source
from ..common.signature import Grid
from ..common.site_plan import given_schedule, site_arguments
from ..common.tma_plan import descriptor, fetchable
from ..launch_plan import Constants, LaunchPlan, PlainDescriptor
from ..plan_builder import PlanBuilder
from ..portable.prefill.plan import copy_result, prefill_tiles
from .arguments import Tiles
from .config import ROWS, WARPS, BlackwellConfig


def launch_plan(config: BlackwellConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan, shared = PlanBuilder(call.bindings()), prefill_tiles(call, ROWS, config.keys, config.lazy)
    if gpu.capability == (9, 0):  # narrower tiles have other swizzles, on which WGMMA meets `miscompiles.py`
        shared = replace(shared, key_width=max(64, shared.key_width), value_width=max(64, shared.value_width))
    tiles = Tiles(**vars(shared), polynomial=config.polynomial, specialised=config.specialised)
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    k, v = fetchable(plan, "k"), fetchable(plan, "v")
    _, heads, groups, queries, _ = call.q.shape
    plan.launch(
        f"{__package__}.kernel:fuseattn_blackwell_prefill",
        math.prod(call.q.shape[:3]) * ceil_div(queries, ROWS),
        plan.operand("q"),
        descriptor(k, config.keys, tiles.key_width, PlainDescriptor),
        descriptor(v, config.keys, tiles.value_width, PlainDescriptor),
        *map(plan.operand, ("out", "row_out")),
        Grid(heads, groups, ceil_div(queries, ROWS)),
        site.captured,
        given_schedule(plan),
        site_source(call.spec, site.setting),
        Constants(tiles),
        num_warps=WARPS,
        num_stages=config.stages,
    )
    copy_result(plan)
    return plan.finish()
