"""The launch plan of the FP8 family."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ....ir.dtypes import DType
from ....ir.expr import index, load
from ...call import Call
from ...codegen.source import operand_source
from ...common.captured_plan import given_captures
from ...common.layouts import readable_by_tma, view_of_load
from ...launch_plan import Constants, LaunchPlan
from ...plan_builder import PlanBuilder
from ..forward.arguments import ScaleSizes
from ..forward.plan import Operands, attend
from ..primitives.tma_plan import WARPGROUP_ROWS, chunk_descriptors
from .arguments import BlockGrid, Form, QuantizedOperand
from .config import FP8_TILE, Fp8Config, fp8_width
from .lowering import Coded, coded

_Q, _K, _V = range(3)


def launch_plan(config: Fp8Config, call: Call, gpu: Gpu) -> LaunchPlan:
    plan, site = PlanBuilder(call.bindings()), coded(call.spec)
    q, k, v = (_quantized(plan, call, site, which, gpu) for which in (_Q, _K, _V))
    _, heads, groups, queries, key_size = call.q.shape
    sizes = ScaleSizes(heads, groups, ceil_div(queries, FP8_TILE) * FP8_TILE, ceil_div(call.k.shape[3], FP8_TILE))
    ratio = load(len(call.captured.tensors), DType.FLOAT32, map(index, ("batch", "head", "key")))
    operands = Operands(
        chunk_descriptors(q.quantized, WARPGROUP_ROWS, config.chunks(key_size)),
        chunk_descriptors(k.quantized, config.keys, config.chunks(key_size)),
        chunk_descriptors(v.quantized, fp8_width(call.v.shape[4]), [config.keys]),
        scales=(q.scales, k.scales, v.scales, sizes),
        further_tensors=(v.ratios,) if site.value_scale else (),
        row_scale=site.row_scale,
        key_ratio=ratio if site.value_scale else None,
    )
    attend(plan, config, replace(call, spec=replace(site.spec, operands=(None, None, None))), operands, gpu)
    return plan.finish()


def _quantized(plan: PlanBuilder, call: Call, site: Coded, which: int, gpu: Gpu) -> QuantizedOperand:
    """Q or K where it lies, if it is stored in FP8 and TMA can read it, and else the results of a step."""
    name, stored = "qkv"[which], site.loads[which]
    *owners, length, size = shape = plan.given(name).shape
    in_place = view_of_load(stored, call.captured, shape) if stored and which != _V else None
    if stored and in_place is not None and readable_by_tma(in_place):
        return QuantizedOperand(plan.given_view(f"tensor{stored.value}", in_place), 0, 0)

    scale, blocks, width = site.value_scale if which == _V else None, ceil_div(length, FP8_TILE), fp8_width(size)
    rows = blocks * FP8_TILE
    matrix = (blocks * width, FP8_TILE) if which == _V else (rows, width)
    scales_shape = (*owners, rows if which == _Q else blocks)
    results = QuantizedOperand(
        plan.buffer(f"quantized_{name}", (*owners, *matrix), torch.float8_e4m3fn),
        plan.buffer(f"{name}_scales", scales_shape, torch.float32) if scale or not stored else 0,
        plan.buffer(f"{name}_ratios", (*owners[:2], rows), torch.float32) if scale else 0,
    )
    form = Form(name, size, width, rotates=site.rotates and which != _V, is_quantized=stored is not None)
    captures, all_blocks = given_captures(plan, call.captured, ()), math.prod(owners) * blocks
    plan.launch(
        f"{__package__}.quantise:fuseattn_quantise",
        min(all_blocks, 2 * gpu.multiprocessors) if form.rotates else all_blocks,  # each builds the rotation
        plan.operand(name),
        results,
        BlockGrid(owners[1], owners[2], blocks, length, all_blocks),
        captures.argument(call.q.shape[3], *call.v.shape[3:]),
        operand_source(site.spec.operands[which], scale, which, size, captures.signature),
        Constants(form),
        num_warps=8,
        num_stages=2 if width <= 128 else 1,
    )
    return results
