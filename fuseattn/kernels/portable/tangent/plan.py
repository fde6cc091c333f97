"""The launch plan of the forward-mode derivative."""

from __future__ import annotations

import math
from dataclasses import replace

from ....cost.gpus import Gpu
from ....cost.limits import fits_schedule, fits_shared_memory
from ....cost.problem import ceil_div
from ...call import Tangent
from ...codegen.source import site_source
from ...codegen.tangent_source import tangent_source
from ...common.signature import Grid
from ...common.site_plan import given_schedule, site_arguments
from ...launch_plan import Constants, LaunchPlan
from ...plan_builder import PlanBuilder
from ...problems import problem_of
from ..prefill.config import PortableConfig
from ..prefill.plan import compile_options, tiles_of

_TILES = {2: [(128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4)], 4: [(32, 32, 4)]}  # by the operands' bytes
_SMALLEST = PortableConfig(16, 16, 4, 1)


def tangent_plan(call: Tangent, gpu: Gpu) -> LaunchPlan:
    config = _config(call, gpu)
    plan, tiles = PlanBuilder(call.bindings()), tiles_of(config, call)
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    grid = Grid(call.q.shape[1], call.q.shape[2], ceil_div(call.q.shape[3], config.rows))
    plan.launch(
        f"{__package__}.kernel:fuseattn_tangent",
        math.prod(call.q.shape[:3]) * grid.tiles,
        *map(plan.operand, ("q", "k", "v", "d_q", "d_k", "d_v", "primal", "statistics", "out", "row_out")),
        grid,
        site.captured,
        given_schedule(plan),
        site_source(call.spec, site.setting),
        tangent_source(call.spec, site.setting, call.slots),
        Constants(tiles),
        **compile_options(config, call),
    )
    return plan.finish()


def _config(call: Tangent, gpu: Gpu) -> PortableConfig:
    """The largest tiles that fit, where each operand comes with its tangent."""
    problem = problem_of(call)
    doubled = replace(problem, key_size=2 * problem.key_size, value_size=2 * problem.value_size)
    doubled = replace(doubled, score_loads=2 * problem.score_loads)
    for config in (PortableConfig(*tile, stages) for tile in _TILES[problem.itemsize] for stages in (3, 2)):
        is_filled = config.rows < 2 * max(problem.queries, 32)
        fits = fits_shared_memory(config.shared_bytes(doubled), gpu) and fits_schedule(
            problem, config.rows, config.keys
        )
        if is_filled and fits:
            return config
    return _SMALLEST
