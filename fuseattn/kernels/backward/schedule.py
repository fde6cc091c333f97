"""Which tiles the backward kernels visit. It is found anew from the mask, since their tiles are their own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cost.backward import SCHEDULE_TILE
from ...cost.problem import ceil_div
from ...ir.expr import TRUE
from ...ir.masks import find_mask
from ..call import Call
from ..launcher import Launcher
from ..schedule import TileLister, list_classes

_MIN_TILES = 9  # fewer cannot repay three launches


@dataclass(frozen=True)
class Schedules:
    """An axis that the mask ignores has size one."""

    classes: Tensor  # (batch, head, group, query tile, key tile): zero where a tile is empty
    by_query: Tensor  # as in the forward pass
    by_key: Tensor


@triton.jit
def fuseattn_backward_list_tiles(
    table: tl.tensor, classes: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor
) -> None:
    owner, column = tl.program_id(0).to(tl.int64) // key_tiles, tl.program_id(0) % key_tiles
    row = table + tl.program_id(0).to(tl.int64) * (query_tiles + 2)
    list_classes(row, classes + (owner * query_tiles * key_tiles + column) * 2, 2 * key_tiles, query_tiles)


def is_masked(call: Call) -> bool:
    return find_mask(call.spec.score).full is not TRUE


def is_worth_a_schedule(call: Call) -> bool:
    tiles = ceil_div(call.q.shape[3], SCHEDULE_TILE) * ceil_div(call.k.shape[3], SCHEDULE_TILE)
    return is_masked(call) and tiles >= _MIN_TILES


class Scheduler:
    def __init__(self, like: Call) -> None:
        mask = find_mask(like.spec.score)
        reads = frozenset().union(*(root.reads for root in mask.roots))
        owners = [
            size if axis in reads else 1 for axis, size in zip(("batch", "head", "group"), like.q.shape, strict=False)
        ]
        lengths = like.q.shape[3], like.k.shape[3]
        self._owners, self._tiles = owners, [ceil_div(length, SCHEDULE_TILE) for length in lengths]
        self._by_query = TileLister(mask, owners, lengths, (SCHEDULE_TILE,) * 2, like.captured, whole_rows=True)
        self._by_key = Launcher(fuseattn_backward_list_tiles, owners[0] * owners[1] * owners[2] * self._tiles[1])

    def __call__(self, call: Call) -> Schedules:
        rows, columns = self._tiles
        by_query = call.q.new_empty((*self._owners, rows, columns + 2), dtype=torch.int32)
        by_key = by_query.new_empty((*self._owners, columns, rows + 2))
        classes = self._by_query(by_query, call.captured)
        self._by_key(by_key, classes, rows, columns)
        return Schedules(classes[..., 0], by_query, by_key)
