"""Which tiles the backward kernels visit. It is found anew from the mask, since their tiles are their own."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ...cost.problem import ceil_div
from ...ir.analysis.masks import find_mask
from ...ir.analysis.tiles import key_ranges
from ...ir.expr import TRUE
from ..call import Call
from ..common.layouts import sizes_read
from ..common.schedule_plan import classes_buffer, list_tiles, table_shape
from ..launch_plan import TensorRef
from ..plan_builder import PlanBuilder, view
from .arguments import RangeLists
from .config import SCHEDULE_TILE, BackwardConfig

_MIN_TILES = 9  # fewer cannot repay listing them


@dataclass(frozen=True)
class Schedules:
    """An axis that the mask ignores has size one."""

    classes: TensorRef  # (batch, head, group, query tile, key tile): zero where a tile is empty
    by_query: TensorRef  # as in the forward pass
    by_key: TensorRef
    pending: RangeLists | None  # if they are left to the kernel that prepares the rows, which saves three launches


def is_masked(call: Call) -> bool:
    return find_mask(call.spec.score).full is not TRUE


def schedules_of(plan: PlanBuilder, call: Call, config: BackwardConfig) -> Schedules | None:
    """None where they would not pay. For a mask that must be scanned, it adds the steps that fill them."""
    lengths, tile = (call.q.shape[3], call.k.shape[3]), (SCHEDULE_TILE, SCHEDULE_TILE)
    query_tiles, key_tiles = (ceil_div(length, SCHEDULE_TILE) for length in lengths)
    if not is_masked(call) or config.carries_dq or query_tiles * key_tiles < _MIN_TILES:
        return None
    mask = find_mask(call.spec.score)
    owners = sizes_read(call.q.shape, *mask.roots)
    by_query = plan.buffer("keys_to_visit", table_shape(owners, lengths, tile), torch.int32)
    *rows, words = table_shape(owners, lengths[::-1], tile)
    by_key = plan.buffer("queries_to_visit", (*rows, words + config.follows_routes), torch.int32)
    ascending = ceil_div(key_tiles, 2) * config.pairs_tiles if config.follows_routes else None
    if key_ranges(mask).tight:
        classes, programs = classes_buffer(plan, by_query, key_tiles), math.prod(owners) * (query_tiles + key_tiles)
        pending = RangeLists(
            by_query, by_key, classes, programs, owners[1], owners[2], query_tiles, key_tiles, ascending
        )
    else:
        classes, pending = list_tiles(plan, by_query, mask, lengths, tile, call.captured, whole_rows=True), None
        kernel = f"{__package__}.schedule:fuseattn_backward_list_tiles"
        plan.launch(kernel, math.prod(owners) * key_tiles, by_key, classes, query_tiles, key_tiles, ascending)
    return Schedules(view(classes, classes.shape[:5], classes.strides[:5]), by_query, by_key, pending)
