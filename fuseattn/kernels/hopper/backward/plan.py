"""The launch plan of the Hopper backward kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ....ir.analysis.masks import find_mask
from ....ir.analysis.scores import matrix_load
from ...backward.call import Backward
from ...backward.learned_plan import learned_gradients
from ...backward.plan import BackwardPass, begin, dq_accum_of, narrow, prepare_rows, sum_splits, target_of
from ...codegen.gradient_source import gradient_source
from ...common.tma_plan import descriptor, fetchable
from ...launch_plan import Buffer, Constants, Descriptor, LaunchPlan, TensorRef
from ...plan_builder import view
from ...portable.backward.plan import query_gradient
from ..primitives.order_plan import Ranking, equal_items, unequal_items
from ..primitives.tma_plan import WARPGROUP_ROWS, batch_shares_a_matrix, chunk_descriptors, staged_descriptor
from .arguments import Order, Tiles
from .config import HopperBackwardConfig, hopper_chunks, hopper_widths

_DQ_BLOCK = (16, 256)  # 64 queries by 64 features of `dq_accum`


class _QueryGradient(NamedTuple):
    exit: str  # see `d_q.py`
    argument: Descriptor | Buffer | None  # of the kernel
    zeroed: TensorRef | None  # before the kernel runs


def launch_plan(config: HopperBackwardConfig, call: Backward, gpu: Gpu) -> LaunchPlan:
    run, forward = begin(call, config), call.forward
    plan, rows = run.plan, config.dk_dv.step
    width, value_width = hopper_widths(forward.k.shape[4], forward.v.shape[4])
    key_chunks, value_chunks = hopper_chunks(forward.k.shape[4], forward.v.shape[4])
    staged = matrix_load(forward.spec.score) if config.staged_stages else None
    source = gradient_source(forward.spec, run.site.on_hopper(staged))
    d_q = _query_gradient(run, config, width)
    prepare_rows(run, source, width, d_q.zeroed)

    tiles = Tiles(
        **vars(replace(run.walks(config.dk_dv), key_width=width, value_width=value_width)),
        stages=config.dk_dv.stages,
        key_stages=config.key_stages,
        staged_stages=config.staged_stages,
        looks_ahead=config.dk_dv.stages > 2 and not source.facts.unmasked_derivative_varies,
        computes_d_q=d_q.argument is not None,
        d_q_exit=d_q.exit,
        store_bytes=config.store_bytes,
        pairs=config.pairs_tiles,
        batch_innermost=batch_shares_a_matrix(forward.spec),
    )
    targets = {name: target_of(run, name) for name in "kv"}  # the kernel computes dV even where it is not wanted
    order, ranking = _order(config, call, width, gpu)
    programs = min(order.items // (ranking.tiles if d_q.exit == "carry" else 1 + tiles.pairs), gpu.multiprocessors)
    plan.launch(
        f"{__package__}.kernel:fuseattn_hopper_backward",
        programs,
        *chunk_descriptors(fetchable(plan, "q"), rows, key_chunks),
        *chunk_descriptors(fetchable(plan, "k"), tiles.owned, key_chunks),
        *chunk_descriptors(fetchable(plan, "v"), tiles.owned, value_chunks),
        *chunk_descriptors(fetchable(plan, "d_out"), rows, value_chunks),
        _in_blocks(run.row_stats, (rows,)),
        staged_descriptor(plan, forward, rows, WARPGROUP_ROWS) if staged else None,
        d_q.argument,
        *(descriptor(x, WARPGROUP_ROWS, min(width, config.store_bytes // x.dtype.itemsize)) for x in targets.values()),
        _carried(run, tiles, programs) if d_q.exit == "carry" else None,
        run.counters,
        run.row_stats,
        run.grid,
        order,
        ranking,
        run.site.captured,
        run.queries_to_visit,
        source,
        Constants(tiles),
        num_warps=4,
        maxnreg=168,
    )
    if isinstance(d_q.zeroed, Buffer):
        narrow(run, d_q.zeroed, of_hopper=True)
    sum_splits(run, targets)
    query_gradient(run)
    learned_gradients(run, gpu)
    return plan.finish()


def _query_gradient(run: BackwardPass, config: HopperBackwardConfig, width: int) -> _QueryGradient:
    if config.dq or not run.plan.has("d_q"):
        return _QueryGradient("", None, None)
    d_q = run.plan.given("d_q")
    if config.dq_in_place:
        target = descriptor(d_q, WARPGROUP_ROWS, config.store_bytes // d_q.dtype.itemsize)
        zeroed = d_q if run.schedules else None  # a schedule skips some queries
        return _QueryGradient("carry" if config.carries_dq else "store", target, zeroed)
    dq_accum = dq_accum_of(run, width)
    if config.adds_by_tma:
        return _QueryGradient("accumulate", _in_blocks(dq_accum, _DQ_BLOCK), dq_accum)
    return _QueryGradient("atomics", dq_accum, dq_accum)


def _carried(run: BackwardPass, tiles: Tiles, programs: int) -> Buffer:
    steps = ceil_div(ceil_div(run.call.forward.q.shape[3], tiles.step), tiles.query_splits) * tiles.heads
    return run.plan.buffer("dq_carried", (steps, programs, 2, math.prod(_DQ_BLOCK)), torch.float32)


def _in_blocks(buffer: Buffer, block: tuple[int, ...]) -> Descriptor:
    """For a buffer whose blocks are contiguous."""
    shape = (math.prod(buffer.shape) // math.prod(block[1:]), *block[1:])
    return Descriptor(view(buffer, shape), block, swizzled=False)


def _order(config: HopperBackwardConfig, call: Backward, width: int, gpu: Gpu) -> tuple[Order, Ranking]:
    batch, heads, groups, queries, _ = call.forward.q.shape
    tiles = ceil_div(call.forward.k.shape[3], config.dk_dv.owned)
    tiles += tiles % 2 * config.pairs_tiles
    order = Order(batch * heads * tiles * config.splits, batch, config.splits)
    if "query" not in find_mask(call.forward.spec.score).keep.reads or config.carries_dq or config.pairs_tiles:
        return order, equal_items(batch * heads, tiles)
    # Enough for one round of items, and more if their queries and `dq_accum` stay in the L2 cache.
    one_round = max(1, round(gpu.multiprocessors / (tiles * config.splits)))
    cached = max(gpu.l2_bytes * 2 // 5 // (8 * groups * queries * width), one_round)
    return order, unequal_items(batch * heads, tiles, cached, defers=cached < 2 * one_round)
