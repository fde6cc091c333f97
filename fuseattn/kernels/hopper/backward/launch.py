"""Prepares launches of the Hopper backward kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ....cost.backward import BackwardPlan, hopper_widths
from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ....ir.masks import find_mask
from ...backward.call import Backward
from ...backward.shared import Prepared, Stage, Walks, for_splits, row_grid, sum_splits, walks_of
from ...generated import constants
from ...launch import table_argument, with_strides
from ...launcher import Launcher
from ...layouts import staged_matrices
from ..gluon import TensorDescriptor, gl
from ..launch import Descriptors, batch_shares_a_matrix
from .kernel import fuseattn_backward_narrow, fuseattn_hopper_backward

_WARPGROUP_KEYS = 64
_SQUARE = (16, 256)  # 64 queries by 64 features of the sums


@dataclass(frozen=True)
class Tiles(Walks):
    stages: int
    key_stages: int
    staged_stages: int
    adds_queries: bool
    adds_by_tma: bool
    batch_innermost: bool


def _flat(tensor: Tensor, block: tuple[int, ...]) -> Any:
    rows = tensor.view(-1, *block[1:])
    return TensorDescriptor.from_tensor(rows, list(block), gl.NVMMASharedLayout(0, 32, len(block)))


def _order(like: Backward, plan: BackwardPlan, width: int, gpu: Gpu) -> tuple[int, ...]:
    """For the loader's `_item`. Where tiles of keys differ in their work, the last heads are taken together."""
    batch, heads, group, queries, _ = like.forward.q.shape
    key_tiles = ceil_div(like.forward.k.shape[3], plan.by_key.owned)
    together = 1
    if "query" in find_mask(like.forward.spec.score).keep.reads:
        # Enough for one round of items, and more if their queries and sums stay in the cache.
        cached = gpu.l2_bytes * 2 // 5 // (8 * group * queries * width)
        together = min(batch * heads, max(cached, round(gpu.multiprocessors / (key_tiles * plan.splits)), 1))
    return batch * heads * key_tiles * plan.splits, batch, plan.splits, key_tiles, batch * heads - together, together


def prepare_keys(like: Backward, plan: BackwardPlan, gpu: Gpu, site: Any) -> Stage:
    forward, rows = like.forward, plan.by_key.step
    assert like.d_k is not None
    width, value_width = hopper_widths(forward.k.shape[4], forward.v.shape[4])
    adds = like.d_q is not None and not plan.by_query
    walks = replace(walks_of(like, plan, plan.by_key), key_width=width, value_width=value_width)
    tiles = Tiles(
        **vars(walks),
        stages=plan.by_key.stages,
        key_stages=plan.key_stages,
        staged_stages=plan.staged_stages,
        adds_queries=adds,
        adds_by_tma=adds and plan.adds_by_tma,
        batch_innermost=batch_shares_a_matrix(forward.spec),
    )
    q, d_out = Descriptors(forward.q, rows, [width]), Descriptors(like.d_out, rows, [value_width])
    k, v = Descriptors(forward.k, tiles.owned, [width]), Descriptors(forward.v, tiles.owned, [value_width])
    staged = Descriptors(staged_matrices(forward), rows, [_WARPGROUP_KEYS]) if plan.staged_stages else None
    row_bytes = 256 if tiles.adds_by_tma else 128
    d_k, d_v = (
        Descriptors(target, _WARPGROUP_KEYS, [min(width, row_bytes // target.element_size())])
        for target in _targets(like, plan)
    )
    grid, order = row_grid(like), _order(like, plan, width, gpu)
    kernel = Launcher(fuseattn_hopper_backward, min(order[0], gpu.multiprocessors), num_warps=4, maxnreg=168)
    narrow = Launcher(fuseattn_backward_narrow, math.prod(forward.q.shape[:3]) * grid[2] * width // math.prod(_SQUARE))
    fixed = site, constants(tiles)

    def launch(call: Backward, prepared: Prepared) -> None:
        forward, targets = call.forward, _targets(call, plan)
        kernel(
            *(describe(t)[0] for describe, t in ((q, forward.q), (k, forward.k), (v, forward.v), (d_out, call.d_out))),
            _flat(prepared.words, (rows,)),
            staged(staged_matrices(forward))[0] if staged else None,
            _flat(prepared.sums, _SQUARE) if plan.adds_by_tma and prepared.sums is not None else prepared.sums,
            d_k(targets[0])[0],
            d_v(targets[1])[0],
            prepared.claimed,
            grid,
            order,
            prepared.captured,
            table_argument(prepared.schedules.by_key if prepared.schedules else None),
            *fixed,
        )
        if call.d_q is not None and adds:
            narrow(prepared.sums, with_strides(call.d_q), grid, tuple(call.d_q.shape[3:]), site.factor, width)
        sum_splits(call.d_k, targets[0])
        sum_splits(call.d_v, targets[1])

    return launch


def _targets(call: Backward, plan: BackwardPlan) -> list[Tensor]:
    """The kernel computes dV even where it is not wanted."""
    v = call.forward.v
    assert call.d_k is not None
    return [for_splits(call.d_k, plan), for_splits(v.new_empty(v.shape) if call.d_v is None else call.d_v, plan)]
