"""Prepares launches of the Hopper backward kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....cost.backward import BackwardPlan, hopper_width
from ....cost.gpus import Gpu
from ....cost.problem import ceil_div
from ....ir.masks import find_mask
from ...backward.call import Backward
from ...backward.shared import Prepared, Stage, Walks, for_splits, row_grid, sum_splits, walk_constants
from ...generated import constants
from ...launch import table_argument, with_strides
from ...launcher import Launcher
from ...layouts import staged_matrices
from ..gluon import TensorDescriptor, gl
from ..launch import Descriptors, batch_shares_a_matrix
from .kernel import fuseattn_backward_narrow, fuseattn_hopper_backward

_WARPGROUP_KEYS = 64
_SQUARE = (16, 256)  # 64 queries by 64 features of the sums
TUNE = {"overlaps": True, "queries_last": False, "registers": 240, "part": 128}


@dataclass(frozen=True)
class Tiles(Walks):
    width: int
    stages: int
    key_stages: int
    staged_stages: int
    adds_queries: bool
    batch_innermost: bool
    queries_last: bool
    registers: int
    loader_registers: int


def _flat(tensor: Tensor, block: tuple[int, ...]) -> Any:
    rows = tensor.view(-1, *block[1:])
    return TensorDescriptor.from_tensor(rows, list(block), gl.NVMMASharedLayout(0, 32, len(block)))


def _order(like: Backward, plan: BackwardPlan, width: int, gpu: Gpu) -> tuple[int, ...]:
    """For the loader's `_item`. Where tiles of keys differ in their work, the last heads are taken together."""
    batch, heads, group, queries, _ = like.forward.q.shape
    key_tiles = ceil_div(like.forward.k.shape[3], plan.by_key.owned)
    together = 1
    if "query" in find_mask(like.forward.spec.score).keep.reads:
        # Enough for two rounds of long items, and more if their queries and sums stay in the cache.
        cached = gpu.l2_bytes * 2 // 5 // (8 * group * queries * width)
        together = min(batch * heads, max(cached, ceil_div(2 * gpu.multiprocessors, key_tiles * plan.splits)))
    return batch * heads * key_tiles * plan.splits, batch, plan.splits, key_tiles, batch * heads - together, together


def prepare_keys(like: Backward, plan: BackwardPlan, gpu: Gpu, site: Any) -> Stage:
    forward, rows = like.forward, plan.by_key.step
    assert like.d_k is not None
    width = hopper_width(forward.k.shape[4], forward.v.shape[4])
    adds = like.d_q is not None and not plan.by_query
    tiles = Tiles(  # type: ignore[call-arg]
        *walk_constants(like, plan, plan.by_key),
        width,
        plan.by_key.stages,
        plan.key_stages,
        plan.staged_stages,
        adds,
        batch_shares_a_matrix(forward.spec),
        TUNE["queries_last"],
        TUNE["registers"],
        504 - 2 * TUNE["registers"],
    )
    q, d_out = (Descriptors(tensor, rows, [width]) for tensor in (forward.q, like.d_out))
    k, v = (Descriptors(tensor, plan.by_key.owned, [width]) for tensor in (forward.k, forward.v))
    staged = Descriptors(staged_matrices(forward), rows, [_WARPGROUP_KEYS]) if plan.staged_stages else None
    columns = width if plan.splits == 1 else 64
    d_k, d_v = (Descriptors(target, _WARPGROUP_KEYS, [columns]) for target in _targets(like, plan))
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
            None if prepared.sums is None else _flat(prepared.sums, _SQUARE),
            d_k(targets[0])[0],
            d_v(targets[1])[0],
            prepared.claimed,
            grid,
            order,
            prepared.captured,
            table_argument(prepared.schedules and prepared.schedules.by_key),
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
