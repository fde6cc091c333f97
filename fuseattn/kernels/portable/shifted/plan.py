"""The launch plan of the kernel for a relative shift."""

from __future__ import annotations

import math

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div, power_of_two
from ...call import Shifted
from ...common.signature import Grid
from ...launch_plan import Constants, LaunchPlan
from ...plan_builder import PlanBuilder
from .arguments import PERIOD, Extents, Tiles

_ROWS, _KEYS = 32, 128


def shifted_plan(call: Shifted, gpu: Gpu) -> LaunchPlan:
    plan, (_, heads, groups, queries, size) = PlanBuilder(call.bindings()), call.q.shape
    width = power_of_two(size)
    keys = min(_KEYS, 2**15 // (width * call.q.element_size() ** 2))  # these fit any GPU
    grid = Grid(heads, groups, ceil_div(queries, PERIOD * _ROWS) * PERIOD)
    plan.launch(
        f"{__package__}.kernel:fuseattn_shifted_products",
        math.prod(call.q.shape[:3]) * grid.tiles,
        *map(plan.operand, ("q", "k", "out")),
        grid,
        Extents(queries, call.k.shape[3], call.out.shape[4], call.first),
        Constants(Tiles(_ROWS, max(keys, 16), size, width, call.precision)),
        num_warps=4,
        num_stages=2,
    )
    return plan.finish()
