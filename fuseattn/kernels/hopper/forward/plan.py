"""The launch plan of the Hopper prefill kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ....ir.analysis.masks import find_mask
from ....ir.analysis.scores import key_vectors, matrix_load
from ....ir.analysis.tiles import key_ranges
from ....ir.expr import TRUE, Expr, find
from ...call import Call
from ...codegen.contract import ForwardFacts
from ...codegen.source import site_source
from ...common.site_plan import given_schedule, key_walk, site_arguments
from ...common.tma_plan import fetchable
from ...launch_plan import Constants, Descriptor, LaunchPlan, TensorRef
from ...plan_builder import PlanBuilder
from ..primitives.order_plan import Ranking, equal_items, unequal_items
from ..primitives.tma_plan import (
    WARPGROUP_ROWS,
    batch_shares_a_matrix,
    chunk_descriptors,
    staged_descriptor,
)
from .arguments import Order, ScaleSizes, Tiles
from .config import HopperConfig

Chunks = list[Descriptor | None]


@dataclass(frozen=True)
class Operands:
    """What the kernel fetches. All but the first three fields are for FP8."""

    q: Chunks
    k: Chunks
    v: Chunks
    scales: tuple[Any, ...] = (0, 0, 0, ScaleSizes(0))  # of Q, K and V, and their sizes
    further_tensors: tuple[TensorRef, ...] = ()  # that the generated code captures
    row_scale: Expr | None = None
    key_ratio: Expr | None = None


def launch_plan(config: HopperConfig, call: Call, gpu: Gpu) -> LaunchPlan:
    plan = PlanBuilder(call.bindings())
    q = None if call.spec.operands[0] else fetchable(plan, "q")
    if config.loader == "tma":
        k, v = fetchable(plan, "k"), fetchable(plan, "v")
    else:  # nothing is fetched from K and V, and their descriptors give only the tiles' type and layout
        k = v = plan.given_view("out", call.out.view(call.v.dtype))
    key_chunks, value_chunks = config.chunks(call.k.shape[4]), config.chunks(call.v.shape[4])
    operands = Operands(
        chunk_descriptors(q, WARPGROUP_ROWS, key_chunks),
        chunk_descriptors(k, config.keys, key_chunks),
        chunk_descriptors(v, config.keys, value_chunks),
    )
    attend(plan, config, call, operands, gpu)
    return plan.finish()


def attend(plan: PlanBuilder, config: HopperConfig, call: Call, operands: Operands, gpu: Gpu) -> None:
    site = site_arguments(
        plan, call, key_walk(call, config.rows, config.keys).needs_bounds_check, operands.further_tensors
    )
    setting = replace(
        site.on_hopper(matrix_load(call.spec.score) if config.staged_stages else None),
        gathers=config.loader != "tma",
        row_scale=operands.row_scale,
        key_ratio=operands.key_ratio,
    )
    source = site_source(call.spec, setting)
    packed = call.q.shape[2] if _packs_heads(config, call, source.facts) else 1
    order, ranking = _order(config, call, packed, gpu)
    programs = min(order.items, gpu.multiprocessors * config.resident)
    tiles = _tiles(config, call, packed, several_rounds=order.items > programs)
    stored = [min(chunk, config.store_columns) for chunk in config.chunks(tiles.value_size)]
    counter = plan.buffer("claimed_items", (1,), torch.int32) if tiles.claim_work else 0
    if tiles.claim_work:  # the kernel may start before this step ends, and waits for it only as it reads the counter
        plan.launch(f"{__package__}.counter:fuseattn_zero_counter", 1, counter, num_warps=1)
    plan.launch(
        f"{__package__}.kernel:fuseattn_hopper_prefill",
        programs,
        *operands.q,
        *operands.k,
        *operands.v,
        *chunk_descriptors(plan.given("out"), WARPGROUP_ROWS, stored),
        *chunk_descriptors(plan.given("copy") if plan.has("copy") else None, WARPGROUP_ROWS, stored),
        staged_descriptor(plan, call, WARPGROUP_ROWS, config.keys) if config.staged_stages else None,
        *operands.scales,
        plan.operand("row_out"),
        counter,
        order,
        ranking,
        site.captured,
        given_schedule(plan),
        source,
        Constants(tiles),
        num_warps=4,
        maxnreg=(tiles.warpgroups * tiles.registers + tiles.loader_registers) // (tiles.warpgroups + 1),
        launch_pdl=tiles.claim_work,
    )


def _tiles(config: HopperConfig, call: Call, packed: int, several_rounds: bool) -> Tiles:
    mask, walk = find_mask(call.spec.score), key_walk(call, config.rows, config.keys)
    masked, (full_start, full_stop) = mask.full is not TRUE, key_ranges(mask).full
    any_full = call.schedule is not None or full_start is not full_stop
    # Masked tiles are worth a lazy softmax where they may be many. But a row's first visible key takes the slow path,
    # unless it lies in the first tile, as a square tile's diagonal does.
    if "query" in mask.keep.reads:
        loads = find(mask.keep, lambda expr: expr.op == "load")
        are_many = call.schedule is not None or any("query" in load.reads for load in loads)
        lazy_masked = config.spanned_queries(packed) <= config.keys and are_many
    else:
        lazy_masked = not any_full
    registers = config.registers(call.v.shape[4], holds_more=lazy_masked and bool(key_vectors(call.spec.score)))
    return Tiles(
        **walk._asdict(),
        key_size=call.k.shape[4],
        value_size=call.v.shape[4],
        warpgroups=config.warpgroups,
        packed=packed,
        stages=config.stages,
        q_stages=config.q_stages,
        staged_stages=config.staged_stages,
        registers=registers.computing,
        loader_registers=registers.loading,
        overlap=config.overlap,
        overlap_items=config.overlap_items,
        pingpong=config.resident == 1,
        any_masked=masked or walk.needs_bounds_check,
        any_full=any_full,
        lazy=config.lazy,
        lazy_masked=config.lazy and lazy_masked,
        batch_innermost=batch_shares_a_matrix(call.spec),
        claim_work=masked and several_rounds,
        fp8=config.itemsize == 1,
        loader=config.loader,
    )


def _packs_heads(config: HopperConfig, call: Call, facts: ForwardFacts) -> bool:
    """Whether the warpgroups take the same queries of different heads, so that a mask's edges cross fewer keys."""
    mask = find_mask(call.spec.score)
    if call.schedule or config.keys >= config.rows:
        return False
    differs_by_head = facts.vectors_read_group or any("group" in root.reads for root in mask.roots)
    return "query" in mask.keep.reads and not differs_by_head


def _order(config: HopperConfig, call: Call, packed: int, gpu: Gpu) -> tuple[Order, Ranking]:
    batch, heads, groups, queries, _ = call.q.shape
    groups, tiles = groups // packed, ceil_div(ceil_div(queries, WARPGROUP_ROWS) * packed, config.warpgroups)
    order = Order(batch * heads * groups * tiles, batch, heads, groups)
    if "query" not in find_mask(call.spec.score).keep.reads:
        return order, equal_items(batch * heads * groups, tiles)
    cached = groups * max(1, gpu.l2_bytes * 2 // 5 // (2 * call.k.shape[3] * (call.k.shape[4] + call.v.shape[4])))
    # Two rounds level a causal mask. But under documents, even the first queries may make a head's longest items.
    defers = call.schedule is not None or cached * tiles < 2 * gpu.multiprocessors * config.resident
    return order, unequal_items(batch * heads * groups, tiles, cached, defers)
