"""The steps that fill a tile schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...cost.problem import ceil_div, power_of_two
from ...ir.analysis.masks import Mask
from ...ir.analysis.tiles import MAX_SCHEDULED_QUERIES
from ...ir.evaluate import Captured
from ..call import Scan
from ..codegen.source import schedule_source
from ..launch_plan import Buffer, LaunchPlan, TensorRef, Unspecialised
from ..plan_builder import PlanBuilder
from .captured_plan import given_captures
from .signature import Grid


def table_shape(owners: Sequence[int], lengths: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    """(batch, head, group, tile, entry), where each tile of the first length lists those of the second."""
    return *owners, ceil_div(lengths[0], tile[0]), ceil_div(lengths[1], tile[1]) + 2


def classes_buffer(plan: PlanBuilder, table: TensorRef, key_tiles: int) -> Buffer:
    """Two words for each tile. The first is its class."""
    return plan.buffer("tile_classes", (*table.shape[:4], key_tiles, 2), torch.int32)


def scan_plan(scan: Scan) -> LaunchPlan:
    plan = PlanBuilder(scan.bindings(), scan.dynamic_kv_len)
    list_tiles(plan, plan.given("table"), scan.mask, scan.lengths, scan.tile, scan.captured)
    return plan.finish()


def list_tiles(
    plan: PlanBuilder,
    table: TensorRef,
    mask: Mask,
    lengths: tuple[int, int],
    tile: tuple[int, int],
    captured: Captured,
    whole_rows: bool = False,
) -> Buffer:
    """Fills a contiguous table, and returns the classes of the tiles."""
    captures, (rows, keys) = given_captures(plan, captured, mask.roots), tile
    assert rows <= MAX_SCHEDULED_QUERIES
    source = schedule_source(mask, captures.signature)
    padded_rows = power_of_two(min(rows, lengths[0]), 1)
    tiles_at_once = max(1, min(16384 // padded_rows if source.facts.scans_tiles else 2048, 2048) // keys)
    programs, key_tiles = math.prod(table.shape[:4]), ceil_div(lengths[1], keys)
    classes = classes_buffer(plan, table, key_tiles)
    shared = (
        Grid(*table.shape[1:4]),
        Unspecialised(key_tiles) if plan.dynamic_kv_len else key_tiles,
        captures.argument(*lengths, 1),
        source,
        rows,
        padded_rows,
    )
    module, chunks = f"{__package__}.schedule", ceil_div(key_tiles, tiles_at_once)
    is_ragged = whole_rows and lengths[0] % rows != 0
    if chunks == 1 and not (source.facts.scans_tiles or plan.dynamic_kv_len):
        arguments = table, classes, *shared, is_ragged, keys, tiles_at_once
        plan.launch(f"{module}:fuseattn_schedule", programs, *arguments, num_warps=8)
        return classes
    # A scan of whole tiles spends most of its time on reductions across warps.
    grid, warps = (programs, min(chunks, 1024)), 2 if source.facts.scans_tiles else 8
    plan.launch(f"{module}:fuseattn_classify_tiles", grid, classes, *shared, keys, tiles_at_once, num_warps=warps)
    plan.launch(f"{module}:fuseattn_list_tiles", programs, table, classes, *shared, is_ragged)
    return classes
