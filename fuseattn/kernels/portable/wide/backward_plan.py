"""The launch plan of the backward pass for wide heads."""

from __future__ import annotations

from dataclasses import replace

import torch

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ...backward.call import Backward
from ...backward.learned_plan import learned_gradients
from ...backward.plan import BackwardPass, begin, prepare_rows
from ...backward.schedule_plan import is_masked
from ...common.site_plan import schedule_table
from ...launch_plan import Constants, LaunchPlan, Unspecialised
from ...problems import problem_of
from .arguments import BackwardTiles, Items
from .config import LANES, WideBackwardConfig, launches, padded_keys
from .plan import options


def launch_plan(config: WideBackwardConfig, call: Backward, gpu: Gpu) -> LaunchPlan:
    run = begin(call, config)
    prepare_rows(run, run.portable_source, run.heads.value_width)
    if any(run.plan.has(f"d_{name}") for name in "qkv"):
        _operand_gradients(run, config, gpu)
    learned_gradients(run, gpu)
    return run.plan.finish()


def _operand_gradients(run: BackwardPass, config: WideBackwardConfig, gpu: Gpu) -> None:
    plan, forward, problem = run.plan, run.call.forward, problem_of(run.call)
    side, width = config.scores.rows, config.products.columns
    tiles = BackwardTiles(**vars(run.heads), owned=side, step=side, masks=is_masked(forward), width=width)
    items = Items(forward.q.shape[1], problem.group, ceil_div(problem.queries, side), padded_keys(problem))
    sizes = {"q": problem.key_size, "k": problem.key_size, "v": problem.value_size}
    pieces = {name: ceil_div(size, width) * plan.has(f"d_{name}") for name, size in sizes.items()}
    each_head, key_tiles = items.groups * items.query_tiles, ceil_div(problem.keys, side)
    parts = launches(problem, side, 2, ceil_div(problem.key_size, width), gpu)
    most = len(parts[0])
    matrices = [
        plan.buffer(name, (most * side, items.columns), dtype) if is_read else None
        for name, dtype, is_read in (
            ("weights", forward.v.dtype, pieces["v"]),
            ("d_scores", forward.q.dtype, pieces["q"] + pieces["k"]),
        )
    ]
    sums = [
        plan.buffer(f"d_{name}_sums", (problem.keys, sizes[name]), torch.float32)
        if pieces[name] and most < each_head
        else None
        for name in "kv"
    ]
    listing = min(most, each_head) if run.schedules else 0
    key_programs = ceil_div(most, each_head) * key_tiles * (pieces["k"] + pieces["v"])
    listings = plan.buffer("listings", (max(1, key_programs * listing),), torch.int32)
    for part in parts:
        plan.launch(
            f"{__package__}.backward_kernel:fuseattn_wide_backward_scores",
            (min(key_tiles, LANES), len(part)),
            *run.operands,
            *matrices,
            run.row_stats,
            run.grid,
            Unspecialised(part.start),
            items,
            run.site.captured,
            run.keys_to_visit,
            run.portable_source,
            Constants(tiles),
            **options(config.scores, forward, gpu, accumulators=2),
        )
        d_k_programs, d_v_programs = (ceil_div(len(part), each_head) * key_tiles * pieces[name] for name in "kv")
        plan.launch(
            f"{__package__}.backward_kernel:fuseattn_wide_backward_products",
            d_k_programs + d_v_programs + len(part) * pieces["q"],
            *map(plan.optional_operand, ("q", "k", "d_out", "d_q", "d_k", "d_v")),
            *matrices,
            *sums,
            listings,
            *map(Unspecialised, (listing, part.start, len(part), d_k_programs, d_v_programs)),
            items,
            run.site.captured,
            schedule_table(plan, run.schedules.classes if run.schedules else None),
            run.keys_to_visit,
            run.portable_source,
            Constants(replace(tiles, step=config.products.depth)),
            **options(config.products, forward, gpu, is_listed=run.schedules is not None),
        )
