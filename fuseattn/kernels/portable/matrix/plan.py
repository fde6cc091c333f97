"""The launch plan of the kernel that writes a matrix of weights."""

from __future__ import annotations

import math

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div, power_of_two
from ...call import Matrix
from ...codegen.source import site_source
from ...common.signature import Grid
from ...common.site_plan import site_arguments
from ...launch_plan import Constants, LaunchPlan
from ...plan_builder import PlanBuilder
from ..prefill.config import PortableConfig
from ..prefill.plan import compile_options, tiles_of

_PROGRAMS_EACH = 8  # for each multiprocessor


def matrix_plan(call: Matrix, gpu: Gpu) -> LaunchPlan:
    _, heads, groups, queries, size = call.q.shape
    side = 64 if call.q.element_size() == 2 else 32 if size <= 128 else 16  # these fit any GPU
    config = PortableConfig(min(side, power_of_two(queries)), side, warps=4, stages=2)
    plan, tiles = PlanBuilder(call.bindings()), tiles_of(config, call)
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    grid = Grid(heads, groups, ceil_div(queries, config.rows))
    programs = math.prod(call.q.shape[:3]) * grid.tiles
    splits = min(ceil_div(call.k.shape[3], config.keys), ceil_div(_PROGRAMS_EACH * gpu.multiprocessors, programs))
    plan.launch(
        f"{__package__}.kernel:fuseattn_weights",
        (programs, splits),
        *map(plan.operand, ("q", "k", "out")),
        grid,
        site.captured,
        site_source(call.spec, site.setting),
        Constants(tiles),
        **compile_options(config, call),
    )
    return plan.finish()
