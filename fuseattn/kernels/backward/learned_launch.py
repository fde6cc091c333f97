"""Prepares the launches that give the gradients of captured tensors."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...cost.backward import learned_tiling
from ...cost.gpus import Gpu
from ...cost.problem import ceil_div
from ...ir.expr import AXES, Expr
from ...ir.scores import reads_only_distance
from ..blockwise import along
from ..dispatch import problem_of
from ..generated import constants
from ..launch import table_argument, with_strides
from ..launcher import Launcher
from ..source import Setting
from . import blockwise
from .call import Backward
from .learned import fuseattn_backward_learned
from .scatter import as_strides, offset_of, scatter
from .shared import Heads, Prepared, Stage, heads_of, row_grid
from .source import gradient_functions

_MAX_STAGED = 2**25  # elements of a matrix of gradients that are held at once, on their way to a smaller tensor
_PROGRAMS_EACH = 4  # for each multiprocessor


@dataclass(frozen=True)
class _Tiles(Heads):
    rows: int
    keys: int
    line: str
    stages: int


def prepare_learned(like: Backward, setting: Setting, gpu: Gpu) -> list[Stage]:
    def stage(slot: int) -> Stage:
        loads = [load for load in like.learned if load.value == slot]
        if any("score" in load.reads for load in loads):  # no index alone says where its gradient goes
            return functools.partial(_fill_by_blocks, slot)
        return functools.partial(_fill, slot, [_Load(like, load, setting, gpu) for load in loads])

    return [*map(stage, like.d_tensors)]


def _fill_by_blocks(slot: int, call: Backward, _: Prepared) -> None:
    blockwise.run(replace(call, d_q=None, d_k=None, d_v=None, d_tensors={slot: call.d_tensors[slot]}))


def _fill(slot: int, loads: list[_Load], call: Backward, prepared: Prepared) -> None:
    gradient = call.d_tensors[slot]
    if len(loads) == 1 and loads[0].can_write:
        loads[0].write(gradient, call, prepared)
        return
    total = torch.zeros_like(gradient, dtype=torch.float32)
    for load in loads:
        load.add(total, call, prepared)
    gradient.copy_(total)


def _line_of(load: Expr) -> str:
    if {"query", "key"} <= load.reads:
        return "distance" if reads_only_distance(load) else "matrix"
    return "query" if "query" in load.reads else "key"


class _Load:
    def __init__(self, like: Backward, load: Expr, setting: Setting, gpu: Gpu) -> None:
        q, k = like.forward.q, like.forward.k
        sizes = dict(zip(AXES, (*q.shape[:4], k.shape[3]), strict=False))
        self._line = line = _line_of(load)
        self._lengths = queries, keys = sizes["query"], sizes["key"]
        self._shape = [size if axis in load.reads else 1 for axis, size in sizes.items()]
        self._offset = offset_of(load, like.d_tensors[load.value], like.forward.captured)
        self._view = as_strides(self._offset, dict(zip(sizes, self._shape, strict=True)))
        self._tiling = tiling = learned_tiling(problem_of(like.forward), line == "distance", gpu)
        self._tiles = rows, columns = ceil_div(queries, tiling.owned), ceil_div(keys, tiling.step)
        self._lines = {"matrix": rows * columns, "distance": rows + columns - 1, "query": rows, "key": columns}[line]
        self._owners = tuple(self._shape[:3])
        self._ignored = tuple(size // read for size, read in zip(q.shape, self._owners, strict=False))
        steps = math.prod(self._ignored) * max(1, rows * columns // self._lines)
        wanted = _PROGRAMS_EACH * gpu.multiprocessors // (self._lines * math.prod(self._owners))
        self._splits = max(1, min(wanted, steps // 4))
        tiles = _Tiles(**vars(heads_of(like)), rows=tiling.owned, keys=tiling.step, line=line, stages=tiling.stages)
        self._fixed = gradient_functions(like.forward.spec, setting, load), constants(tiles)
        self._launchers: dict[int, Launcher] = {}
        self.can_write = self._view is not None and self._splits == 1 and line in ("matrix", *load.reads)

    def write(self, gradient: Tensor, call: Backward, prepared: Prepared) -> None:
        assert self._view is not None
        if math.prod(self._shape) < gradient.numel():
            gradient.zero_()
        self._launch(gradient.as_strided(self._shape, *self._view)[None], 0, self._lines, call, prepared)

    def add(self, total: Tensor, call: Backward, prepared: Prepared) -> None:
        queries, keys = self._lengths
        if self._line == "matrix":
            rows = max(1, _MAX_STAGED // (self._splits * math.prod(self._owners) * keys * self._tiling.owned))
            for row in range(0, self._tiles[0], rows):
                self._add_rows(total, row, min(row + rows, self._tiles[0]), call, prepared)
            return
        widths = {"distance": (self._tiling.owned, queries + keys - 1), "query": (queries, 1), "key": (1, keys)}
        parts = total.new_zeros((self._splits, *self._owners, *widths[self._line]))
        self._launch(parts, 0, self._lines, call, prepared)
        leaves = self._leaves(total.device, 0, queries)
        if self._line == "distance":
            distance = torch.arange(1 - queries, keys, device=total.device).view(1, 1, 1, 1, -1)
            leaves |= {"query": distance.neg().clamp(min=0), "key": distance.clamp(min=0)}
            scatter(total, self._offset, parts.sum((0, 4))[:, :, :, None], leaves, call.forward.captured)
        elif self._view is None:
            scatter(total, self._offset, parts.sum(0), leaves, call.forward.captured)
        else:
            total.as_strided(self._shape, *self._view).add_(parts.sum_to_size(self._shape))

    def _add_rows(self, total: Tensor, row: int, end: int, call: Backward, prepared: Prepared) -> None:
        first, stop = row * self._tiling.owned, min(end * self._tiling.owned, self._lengths[0])
        parts = total.new_empty((self._splits, *self._owners, stop - first, self._lengths[1]))
        self._launch(parts, row * self._tiles[1], (end - row) * self._tiles[1], call, prepared)
        amounts = parts.sum(0) if self._splits > 1 else parts[0]
        if self._view is None:
            scatter(total, self._offset, amounts, self._leaves(total.device, first, stop), call.forward.captured)
        else:
            total.as_strided(self._shape, *self._view)[:, :, :, first:stop].add_(amounts)

    def _leaves(self, device: torch.device, first_query: int, stop_query: int) -> dict[str, Tensor]:
        spans = [*((0, size) for size in self._owners), (first_query, stop_query), (0, self._lengths[1])]
        return {
            axis: along(n, slice(*span), device)
            for n, (axis, span) in enumerate(zip(AXES, spans, strict=False))
            if axis in self._offset.reads
        }

    def _launch(self, target: Tensor, first_line: int, lines: int, call: Backward, prepared: Prepared) -> None:
        if lines not in self._launchers:
            programs = lines * self._splits * math.prod(self._owners)
            options: dict[str, Any] = {"num_warps": self._tiling.warps, "num_stages": self._tiling.stages}
            self._launchers[lines] = Launcher(fuseattn_backward_learned, programs, **options)
        tensors = (with_strides(tensor) for tensor in (call.forward.q, call.forward.k, call.forward.v, call.d_out))
        self._launchers[lines](
            *tensors,
            prepared.words,
            row_grid(call),
            with_strides(target[0]),
            target.stride(0),
            (*self._owners, *self._ignored, lines, self._splits),
            first_line,
            prepared.captured,
            table_argument(prepared.schedules.classes if prepared.schedules else None),
            *self._fixed,
        )
