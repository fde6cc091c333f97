"""The launch plan of the forward pass for wide heads."""

from __future__ import annotations

from typing import Any

import torch

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ...call import Call
from ...codegen.source import site_source
from ...common.site_plan import given_schedule, key_walk, site_arguments
from ...launch_plan import Constants, LaunchPlan, Unspecialised
from ...plan_builder import PlanBuilder
from ...problems import problem_of
from ..prefill.plan import copy_result
from .arguments import Items, Tiles
from .config import LANES, Matmul, WideConfig, launches, padded_keys


def launch_plan(config: WideConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan, problem = PlanBuilder(call.bindings()), problem_of(call)
    rows, keys, values = config.scores.rows, config.scores.columns, config.values
    sizes = problem.key_size, problem.value_size, values.columns, values.depth
    may_grow = problem.has_headroom and problem.has_softmax and not (problem.exact_softmax or problem.batch_invariant)
    tiles = Tiles(*key_walk(call, rows, keys), *sizes, call.precision, may_grow and call.v.dtype == torch.bfloat16)
    site = site_arguments(plan, call, tiles.needs_bounds_check)
    items = Items(call.q.shape[1], problem.group, ceil_div(problem.queries, rows), padded_keys(problem))
    pieces, steps = ceil_div(problem.value_size, values.columns), items.columns // keys
    parts = launches(problem, rows, 1, pieces, gpu)
    weights = plan.buffer("weights", (len(parts[0]) * rows, items.columns), call.v.dtype)
    statistics = plan.buffer("statistics", (len(parts[0]), steps, 2, rows), torch.float32)
    constants = items, site.captured, given_schedule(plan), site_source(call.spec, site.setting), Constants(tiles)
    for part in parts:
        shared = weights, statistics, Unspecialised(part.start), *constants
        plan.launch(
            f"{__package__}.kernel:fuseattn_wide_weights",
            (min(steps, LANES), len(part)),
            *map(plan.operand, "qk"),
            *shared,
            **options(config.scores, call, gpu),
        )
        plan.launch(
            f"{__package__}.kernel:fuseattn_wide_values",
            (pieces, len(part)),
            *map(plan.operand, ("v", "out", "row_out")),
            *shared,
            **options(values, call, gpu, is_listed=call.schedule is not None),
        )
    copy_result(plan)
    return plan.finish()


def options(matmul: Matmul, call: Call, gpu: Gpu, is_listed: bool = False, accumulators: int = 1) -> dict[str, Any]:
    """Where a schedule lists the steps, Triton spends half of its stages on the list."""
    stages = 2 * matmul.stages - 1 if is_listed else matmul.stages
    given = {"num_warps": matmul.warps, "num_stages": stages, "enable_fp_fusion": call.contracts}
    # With two programs on a multiprocessor, one multiplies while the other begins or ends a tile.
    # Only WGMMA, which reads its operands from shared memory, leaves registers for that.
    takes_half = (matmul.rows, accumulators * matmul.columns) == (128, 128) and gpu.capability == (9, 0)
    return given | {"maxnreg": 128} if takes_half else given
