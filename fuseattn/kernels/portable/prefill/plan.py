"""The launch plan of the portable prefill kernel."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div, power_of_two
from ...call import Call
from ...codegen.source import site_source
from ...common.signature import Grid
from ...common.site_plan import given_schedule, key_walk, site_arguments
from ...launch_plan import Constants, LaunchPlan
from ...plan_builder import PlanBuilder
from .arguments import PrefillTiles, Tiles
from .config import PortableConfig


def launch_plan(config: PortableConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan, tiles = PlanBuilder(call.bindings()), tiles_of(config, call)
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    _, heads, groups, queries, _ = call.q.shape
    query_tiles = ceil_div(queries, config.rows)
    plan.launch(
        f"{__package__}.kernel:fuseattn_prefill",
        math.prod(call.q.shape[:3]) * query_tiles,
        *map(plan.operand, ("q", "k", "v", "out", "row_out")),
        Grid(heads, groups, query_tiles),
        site.captured,
        given_schedule(plan),
        site_source(call.spec, site.setting),
        Constants(tiles),
        **compile_options(config, call),
    )
    copy_result(plan)
    return plan.finish()


def prefill_tiles(call: Call, rows: int, keys: int, lazy: bool) -> PrefillTiles:
    key_size, value_size = call.k.shape[4], call.v.shape[4]
    return PrefillTiles(
        **key_walk(call, rows, keys)._asdict(),
        key_size=key_size,
        key_width=power_of_two(key_size),
        value_size=value_size,
        value_width=power_of_two(value_size),
        lazy=lazy,
    )


def tiles_of(config: PortableConfig, call: Call) -> Tiles:
    """With no packing and no splits."""
    shared, is_transposed = prefill_tiles(call, config.rows, config.keys, config.lazy), call.k.stride(3) == 1
    return Tiles(
        **vars(shared),
        stages=config.stages,
        tiles_differ=shared.key_width != shared.value_width or is_transposed != (call.v.stride(3) == 1),
        precision=call.precision,
        packed=1,
        merge_parts=0,
        stream_k_sequences=0,
        heads_are_sequences=False,
        overlap_launch=False,
    )


def compile_options(config: PortableConfig, call: Call) -> dict[str, Any]:
    return {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": call.contracts}


def copy_result(plan: PlanBuilder) -> None:
    if plan.has("copy"):
        plan.run(Tensor.copy_, plan.given("copy"), plan.given("out"))
