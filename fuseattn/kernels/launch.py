"""Launches a call's kernels as a plan says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..cost.gpus import Gpu
from ..cost.problem import Plan, ceil_div, power_of_two
from ..ir.expr import TRUE, Expr
from ..ir.masks import find_mask
from . import portable
from .call import Call
from .generated import INTERPRETING, constants, flatten, site_functions


@dataclass(frozen=True)
class Tiles:
    """The constants that the portable kernels are compiled for."""

    rows: int
    keys: int
    ragged: bool  # whether a tile can reach past the last key
    schedule_rows: int  # both zero without a schedule
    schedule_keys: int
    key_size: int
    key_width: int
    value_size: int
    value_width: int
    precision: str
    packed: int
    merge_splits: int  # a power of two, or zero for no merge
    overlap_launch: bool


def with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()


def site_arguments(call: Call, staged: Expr | None = None) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
    """The `captured`, `schedule` and `site` arguments of every attention kernel."""
    signature, captured = flatten((call.q.shape[3], *call.v.shape[3:]), call.captured)
    site = site_functions(call.spec, signature, call.q.element_size() == 2, staged)
    if call.schedule is None:
        return captured, (0,), site
    table = call.schedule.table
    return captured, (table, *table.expand(*call.q.shape[:3], -1, -1).stride()[:4]), site


def walk_constants(call: Call, plan: Plan) -> tuple[int, int, bool, int, int]:
    """The first fields of either family's `Tiles`."""
    rows, keys = (call.schedule.rows, call.schedule.keys) if call.schedule else (0, 0)
    return plan.rows, plan.keys, call.k.shape[3] % (keys or plan.keys) != 0, rows, keys


def is_masked(call: Call) -> bool:
    return find_mask(call.spec.score).full is not TRUE


def launch(call: Call, plan: Plan, gpu: Gpu) -> None:
    if plan.kernel == "hopper":
        from .hopper.launch import launch_hopper

        launch_hopper(call, plan, gpu)
        return
    batch, heads, group, queries, key_size = call.q.shape
    value_size = call.v.shape[4]
    tiles = Tiles(
        *walk_constants(call, plan),
        key_size,
        power_of_two(key_size),
        value_size,
        power_of_two(value_size),
        "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        plan.packed,
        merge_splits=power_of_two(plan.splits, 2) if plan.splits > 1 else 0,
        overlap_launch=plan.splits > 1 and gpu.capability >= (9, 0) and not INTERPRETING,
    )
    operands = [with_strides(tensor) for tensor in (call.q, call.k, call.v)]
    results = [with_strides(call.out), with_strides(call.row_out)]
    captured, schedule, site = site_arguments(call)
    row_tiles = ceil_div(queries * plan.packed, plan.rows)
    programs = batch * heads * (group // plan.packed) * row_tiles * plan.splits
    shared = (captured, schedule, site, constants(tiles))
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    if plan.kernel == "portable":
        portable.fuseattn_prefill[(programs,)](*operands, *results, (heads, group, row_tiles), *shared, **options)
        return
    rows = batch * heads * group * queries
    widths = (tiles.value_width, 2) if plan.splits > 1 else (0, 0)
    partial = tuple(call.q.new_empty(rows * plan.splits * width, dtype=torch.float32) for width in widths)
    grid = (heads, group, row_tiles, plan.splits)
    portable.fuseattn_decode[(programs,)](*operands, *results, partial, grid, *shared, **options)
    if plan.splits > 1:
        warps = min(8, max(1, tiles.merge_splits * tiles.value_width // 1024))
        portable.fuseattn_merge[(rows,)](
            *results, partial, grid, captured, site, constants(tiles), num_warps=warps, launch_pdl=tiles.overlap_launch
        )
