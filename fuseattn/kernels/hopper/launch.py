"""Launches the Hopper prefill kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...cost.gpus import Gpu
from ...cost.problem import Plan, ceil_div, head_chunks
from ...ir.expr import find
from ...ir.scores import matrix_load
from ..call import Call
from ..generated import constants
from ..launch import is_masked, site_arguments, walk_constants, with_strides
from ..layouts import staged_matrices
from .gluon import TensorDescriptor, gl
from .prefill import fuseattn_hopper_prefill


@dataclass(frozen=True)
class Tiles:
    """The constants that the kernel is compiled for."""

    rows: int
    keys: int
    ragged: bool
    schedule_rows: int
    schedule_keys: int
    warpgroups: int
    stages: int
    q_stages: int
    staged_stages: int  # zero where no bias or mask comes by TMA
    any_masked: bool
    batch_innermost: bool  # so that a bias which the batch shares is still in the L2 cache at its next use
    claim_work: bool  # whether programs claim unequal items from a counter, or take equal ones in turn


@functools.cache
def _layout(rows: int, columns: int, dtype: torch.dtype) -> Any:
    element = getattr(gl, str(dtype).removeprefix("torch."))
    return gl.NVMMASharedLayout.get_default_for([1, 1, 1, rows, columns], element)


def _descriptors(tensor: Tensor, rows: int, chunks: Iterable[int]) -> tuple[Any, ...]:
    # The stride of an axis of size one is arbitrary, but TMA still wants it aligned.
    strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:4], tensor.stride(), strict=False)]
    descriptors = [
        TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], [1, 1, 1, rows, n], _layout(rows, n, tensor.dtype))
        for n in chunks
    ]
    return (*descriptors, None)[:2]


def launch_hopper(call: Call, plan: Plan, gpu: Gpu) -> None:
    batch, heads, group, queries, key_size = call.q.shape
    keys, value_size = call.v.shape[3:]
    owners, query_tiles = batch * heads * group, ceil_div(queries, plan.rows)
    items = owners * query_tiles
    masked = is_masked(call)
    loads = find(call.spec.score, lambda expr: expr.op == "load")
    walk = walk_constants(call, plan)
    tiles = Tiles(
        *walk,
        plan.warps // 4,
        plan.stages,
        plan.q_stages,
        plan.staged_stages,
        any_masked=masked or walk[2],
        batch_innermost=any({"head", "query", "key"} <= e.reads and "batch" not in e.reads for e in loads),
        claim_work=masked and items > gpu.multiprocessors,
    )
    cached_heads = max(1, gpu.l2_bytes * 2 // 5 // (2 * keys * (key_size + value_size)))
    section = min(owners, cached_heads * group) if masked else 1
    last_section = owners // section - 1
    order = (items, heads, group, query_tiles, section, last_section, owners - last_section * section)
    key_chunks, value_chunks = head_chunks(key_size), head_chunks(value_size)
    fuseattn_hopper_prefill[(min(items, gpu.multiprocessors),)](
        *_descriptors(call.q, 64, key_chunks),
        *_descriptors(call.k, plan.keys, key_chunks),
        *_descriptors(call.v, plan.keys, value_chunks),
        *_descriptors(call.out, 64, (min(chunk, plan.store_columns) for chunk in value_chunks)),
        _descriptors(staged_matrices(call), 64, [plan.keys])[0] if plan.staged_stages else None,
        with_strides(call.row_out),
        call.q.new_zeros(1, dtype=torch.int32) if tiles.claim_work else 0,
        order,
        *site_arguments(call, matrix_load(call.spec.score) if plan.staged_stages else None),
        constants(tiles),
        num_warps=4,
        maxnreg=168 if tiles.warpgroups == 2 else 128,
        launch_pdl=tiles.claim_work,
    )
