"""Prepares launches of the Hopper prefill kernel."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...cost.gpus import Gpu
from ...cost.problem import Plan, ceil_div, head_chunks
from ...ir.expr import TRUE, find
from ...ir.masks import find_mask
from ...ir.scores import matrix_load
from ..call import Call
from ..generated import constants
from ..launch import Launch, SiteArguments, schedule_argument, walk_constants, with_strides
from ..launcher import Launcher
from ..layouts import readable_by_tma, staged_matrices
from .gluon import TensorDescriptor, gl
from .prefill import fuseattn_hopper_prefill

_WARPGROUP_ROWS = 64


@dataclass(frozen=True)
class Tiles:
    """The constants that the kernel is compiled for."""

    rows: int
    keys: int
    ragged: bool
    schedule_rows: int
    schedule_keys: int
    key_size: int
    value_size: int
    warpgroups: int
    stages: int
    q_stages: int
    staged_stages: int  # zero where no bias or mask comes by TMA
    any_masked: bool
    overlap_items: bool
    batch_innermost: bool  # so that a bias which the batch shares is still in the L2 cache at its next use
    claim_work: bool  # whether programs claim unequal items from a counter, or take equal ones in turn
    stale: int = 0
    poly: int = 0
    nosum: bool = False
    norescale: bool = False
    baton: bool = True


EXPERIMENT: dict = {}


class _Descriptors:
    """TMA descriptors for the one or two chunks of any tensor laid out like a given one."""

    def __init__(self, like: Tensor, rows: int, chunks: Iterable[int]) -> None:
        self._copies = not readable_by_tma(like)
        like = torch.empty_like(like, device="meta", memory_format=torch.contiguous_format) if self._copies else like
        # The stride of an axis of size one is arbitrary, but TMA still wants it aligned.
        strides = [stride if size > 1 else 16 for size, stride in zip(like.shape[:4], like.stride(), strict=False)]
        element = getattr(gl, str(like.dtype).removeprefix("torch."))
        self._templates = [
            TensorDescriptor(
                like.new_empty(0, device="meta"),
                list(like.shape),
                [*strides, 1],
                [1, 1, 1, rows, columns],
                gl.NVMMASharedLayout.get_default_for([1, 1, 1, rows, columns], element),
            )
            for columns in chunks
        ]

    def __call__(self, tensor: Tensor) -> list[Any]:
        base = tensor.clone(memory_format=torch.contiguous_format) if self._copies else tensor
        descriptors = [copy.copy(template) for template in self._templates]
        for descriptor in descriptors:
            descriptor.base = base
        return [*descriptors, None][:2]


def prepare(like: Call, plan: Plan, gpu: Gpu) -> Launch:
    batch, heads, group, queries, key_size = like.q.shape
    keys, value_size = like.v.shape[3:]
    owners, query_tiles = batch * heads * group, ceil_div(queries, plan.rows)
    items = owners * query_tiles
    masked = find_mask(like.spec.score).full is not TRUE
    loads = find(like.spec.score, lambda expr: expr.op == "load")
    walk = walk_constants(like, plan)
    tiles = Tiles(
        *walk,
        key_size,
        value_size,
        plan.warps // 4,
        plan.stages,
        plan.q_stages,
        plan.staged_stages,
        any_masked=masked or walk[2],
        overlap_items=plan.warps == 8 and value_size <= 128 and plan.q_stages > 1,
        batch_innermost=any({"head", "query", "key"} <= load.reads and "batch" not in load.reads for load in loads),
        claim_work=masked and items > gpu.multiprocessors,
        **EXPERIMENT,
    )
    cached_heads = max(1, gpu.l2_bytes * 2 // 5 // (2 * keys * (key_size + value_size)))
    section = min(owners, cached_heads * group) if masked else 1
    last_section = owners // section - 1
    order = (items, heads, group, query_tiles, section, last_section, owners - last_section * section)

    key_chunks, value_chunks = head_chunks(key_size), head_chunks(value_size)
    q = None if like.spec.operands[0] else _Descriptors(like.q, _WARPGROUP_ROWS, key_chunks)
    k, v = _Descriptors(like.k, plan.keys, key_chunks), _Descriptors(like.v, plan.keys, value_chunks)
    out = _Descriptors(like.out, _WARPGROUP_ROWS, (min(chunk, plan.store_columns) for chunk in value_chunks))
    staged = _Descriptors(staged_matrices(like), _WARPGROUP_ROWS, [plan.keys]) if plan.staged_stages else None
    site = SiteArguments(like, tiles.ragged, matrix_load(like.spec.score) if staged else None, stages_vectors=True)
    fixed = (site.functions, constants(tiles))
    attend = Launcher(
        fuseattn_hopper_prefill,
        min(items, gpu.multiprocessors),
        num_warps=4,
        maxnreg=168 if tiles.warpgroups == 2 else 128,
        launch_pdl=tiles.claim_work,
    )

    def launch(call: Call) -> None:
        captured = site.captured(call)
        attend(
            *(q(call.q) if q else (None, None)),
            *k(call.k),
            *v(call.v),
            *out(call.out),
            staged(staged_matrices(call))[0] if staged else None,
            with_strides(call.row_out),
            call.q.new_zeros(1, dtype=torch.int32)
            if tiles.claim_work
            else 0,  # last, as only this may still be running
            order,
            captured,
            schedule_argument(call),
            *fixed,
        )

    return launch
