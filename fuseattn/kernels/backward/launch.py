"""Prepares the launches of a backward call: the rows' numbers and the schedule first, then each wanted gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...cost.backward import BackwardPlan, Tiling, hopper_widths
from ...cost.gpus import Gpu
from ...cost.problem import ceil_div, power_of_two
from ...ir.scores import matrix_load
from ..generated import constants
from ..launch import SiteArguments, table_argument, with_strides
from ..launcher import Launcher
from .call import Backward
from .learned_launch import prepare_learned
from .means import fuseattn_backward_means
from .portable import fuseattn_backward_keys, fuseattn_backward_queries
from .rows import fuseattn_backward_rows
from .schedule import Scheduler, is_worth_a_schedule
from .shared import Prepared, Stage, for_splits, is_ragged, row_grid, sum_splits, walks_of
from .source import gradient_functions

_ROW_ELEMENTS = 4096  # for each program that prepares rows
_MEANS_TILING, _SCANNED_ROWS = Tiling(64, 32, 4, 1), 1024


def prepare(like: Backward, plan: BackwardPlan, gpu: Gpu) -> Callable[[Backward], None]:
    forward, hopper = like.forward, plan.kernel == "hopper"
    staged = matrix_load(forward.spec.score) if plan.staged_stages else None
    arguments = SiteArguments(forward, is_ragged(like), staged, hopper)
    site = gradient_functions(forward.spec, arguments.setting)
    portable = arguments.portable_setting
    stages = [_prepare_means(like, plan, gradient_functions(forward.spec, portable))] if portable.half else []
    if hopper:
        from ..hopper.backward.launch import prepare_keys

        stages.append(prepare_keys(like, plan, gpu, site))
    elif like.d_k is not None or like.d_v is not None:
        wanted = [(like.d_k is not None, like.d_v is not None)]
        wanted = [(True, False), (False, True)] if plan.passes == 2 and all(wanted[0]) else wanted
        stages += [_prepare_keys(like, plan, site, *which) for which in wanted]
    if like.d_q is not None and plan.by_query:
        stages.append(_prepare_queries(like, plan, plan.by_query, gradient_functions(forward.spec, portable)))
    stages += prepare_learned(like, portable, gpu)
    scheduler = Scheduler(forward) if is_worth_a_schedule(forward) else None
    grid = row_grid(like)
    rows = math.prod(forward.q.shape[:3]) * grid[2]
    width = hopper_widths(forward.k.shape[4], forward.v.shape[4])[0] if hopper else power_of_two(forward.v.shape[4])
    tile_rows = min(64, _ROW_ELEMENTS // width)
    prepare_rows = Launcher(fuseattn_backward_rows, rows // tile_rows)
    adds = like.d_q is not None and not plan.by_query

    def launch(call: Backward) -> None:
        statistics, captured = call.forward.row_out, arguments.captured(call.forward)
        prepared = Prepared(
            captured,
            statistics.new_empty(rows * grid[3]),
            scheduler(call.forward) if scheduler else None,
            statistics.new_empty(rows * width) if adds else None,
            statistics.new_empty(1, dtype=torch.int32) if hopper else None,
        )
        given = map(_optional, (call.forward.out, call.d_out, statistics, call.d_sum))
        prepare_rows(*given, prepared.words, prepared.sums, prepared.claimed, grid, captured, site, tile_rows, width)
        for stage in stages:
            stage(call, prepared)

    return launch


def _optional(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else with_strides(tensor)


def _operands(call: Backward) -> list[Any]:
    return [with_strides(tensor) for tensor in (call.forward.q, call.forward.k, call.forward.v, call.d_out)]


def _prepare_means(like: Backward, plan: BackwardPlan, site: Any) -> Stage:
    q = like.forward.q
    always = any("key" not in load.reads for load in like.learned)
    rows = _MEANS_TILING.owned if always else min(_SCANNED_ROWS, power_of_two(q.shape[3], _MEANS_TILING.owned))
    grid = (*row_grid(like), ceil_div(q.shape[3], rows))
    kernel = Launcher(fuseattn_backward_means, math.prod(q.shape[:3]) * grid[4], num_stages=1 + always)
    tiles = constants(walks_of(like, plan, _MEANS_TILING))

    def launch(call: Backward, prepared: Prepared) -> None:
        schedule = table_argument(prepared.schedules.by_query if prepared.schedules else None)
        rows_given = map(_optional, (call.forward.row_out, call.d_sum))
        kernel(
            *_operands(call), *rows_given, prepared.words, grid, prepared.captured, schedule, site, tiles, rows, always
        )

    return launch


def _prepare_keys(like: Backward, plan: BackwardPlan, site: Any, keys: bool, values: bool) -> Stage:
    tiling, k = plan.by_key, like.forward.k
    grid = (*row_grid(like), ceil_div(k.shape[3], tiling.owned))
    programs = k.shape[0] * k.shape[1] * grid[4] * plan.splits
    kernel = Launcher(fuseattn_backward_keys, programs, num_warps=tiling.warps, num_stages=tiling.stages)
    tiles = constants(walks_of(like, plan, tiling))

    def launch(call: Backward, prepared: Prepared) -> None:
        d_k, d_v = (
            for_splits(gradient, plan) if wanted and gradient is not None else None
            for gradient, wanted in ((call.d_k, keys), (call.d_v, values))
        )
        schedule = table_argument(prepared.schedules.by_key if prepared.schedules else None)
        targets = map(_optional, (d_k, d_v))
        kernel(*_operands(call), *targets, prepared.words, grid, prepared.captured, schedule, site, tiles)
        sum_splits(call.d_k, d_k)
        sum_splits(call.d_v, d_v)

    return launch


def _prepare_queries(like: Backward, plan: BackwardPlan, tiling: Tiling, site: Any) -> Stage:
    q = like.forward.q
    grid = (*row_grid(like), ceil_div(q.shape[3], tiling.owned))
    programs = math.prod(q.shape[:3]) * grid[4]
    kernel = Launcher(fuseattn_backward_queries, programs, num_warps=tiling.warps, num_stages=tiling.stages)
    tiles = constants(walks_of(like, plan, tiling))

    def launch(call: Backward, prepared: Prepared) -> None:
        schedule = table_argument(prepared.schedules.by_query if prepared.schedules else None)
        kernel(*_operands(call), _optional(call.d_q), prepared.words, grid, prepared.captured, schedule, site, tiles)

    return launch
