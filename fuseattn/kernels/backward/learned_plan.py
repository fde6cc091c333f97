"""The steps that give the gradients of captured tensors."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from ...cost.gpus import Gpu
from ...cost.problem import Problem, ceil_div, power_of_two
from ...ir.analysis.scores import reads_only_distance
from ...ir.expr import AXES, Expr
from ..codegen.gradient_source import gradient_source
from ..common.site_plan import broadcast_strides
from ..launch_plan import Constants, TensorRef, WholeCall
from ..plan_builder import view
from ..problems import problem_of
from ..reference import learned_sums
from ..reference.scatter import as_strides, offset_of
from .arguments import LearnedTiles, LearnedWork
from .config import RESERVED_BYTES, Tiling, row_width
from .plan import BackwardPass

_MAX_STAGED = 2**25  # elements of a matrix of gradients that are held at once, on their way to a smaller tensor
_PROGRAMS_EACH = 4  # for each multiprocessor


def learned_gradients(run: BackwardPass, gpu: Gpu) -> None:
    plan = run.plan
    for slot in run.call.d_tensors:
        gradient, exprs = plan.given(f"d_tensor{slot}"), [load for load in run.call.learned if load.slot == slot]
        if any("score" in load.reads for load in exprs):  # no index alone says where its gradient goes
            plan.run(learned_sums.fill_by_blocks, WholeCall(), slot)
            continue
        loads = [_Load(run, load, gpu) for load in exprs]
        if len(loads) == 1 and loads[0].can_write:
            loads[0].write(gradient)
            continue
        total = plan.zeros(f"d_tensor{slot}_sum", gradient.shape, torch.float32)
        for load in loads:
            load.add(total)
        plan.run(Tensor.copy_, gradient, total)


def _tiling(problem: Problem, square: bool, gpu: Gpu) -> Tiling:
    """The kernel holds three or four tiles of scores in registers."""
    tiles = [(32, 32), (16, 16)]
    if problem.itemsize == 2:
        is_plain = problem.score_operations <= 2 and problem.score_loads == bool(problem.staged_itemsize)
        tiles = ([] if square else [(128, 128)] * is_plain + [(128, 64)]) + [(64, 64), *tiles]
    for (rows, keys), stages in itertools.product(tiles, (3, 2)):
        loaded = 4 * rows * keys * (problem.score_loads > 1)
        row_bytes = 256 if problem.is_wide else row_width(problem) * problem.itemsize
        fits = stages * ((rows + keys) * row_bytes + loaded + 16 * rows)
        if fits + 4 * RESERVED_BYTES <= gpu.shared_bytes and rows <= power_of_two(problem.queries, 32):
            return Tiling(rows, keys, 8 if rows == 128 else 4, stages)
    return Tiling(16, 16, 4, 1)


def _line_of(load: Expr) -> str:
    if {"query", "key"} <= load.reads:
        return "distance" if reads_only_distance(load) else "matrix"
    return "query" if "query" in load.reads else "key"


class _Load:
    """One load of a learned tensor. A program sums a line of tiles that read it alike: see `learned.py`."""

    def __init__(self, run: BackwardPass, load: Expr, gpu: Gpu) -> None:
        forward = run.call.forward
        sizes = dict(zip(AXES, (*forward.q.shape[:4], forward.k.shape[3]), strict=False))
        self._run, self._plan, self._load, self._line = run, run.plan, load, _line_of(load)
        self._queries, self._keys = sizes["query"], sizes["key"]
        self._shape = [size if axis in load.reads else 1 for axis, size in sizes.items()]
        self._offset = offset_of(load, run.call.d_tensors[load.slot], forward.captured)
        self._as_strides = as_strides(self._offset, dict(zip(sizes, self._shape, strict=True)))
        self._tiling = _tiling(problem_of(forward), self._line == "distance", gpu)
        rows, columns = ceil_div(self._queries, self._tiling.owned), ceil_div(self._keys, self._tiling.step)
        self._query_tiles, self._key_tiles = rows, columns
        lines = {"matrix": rows * columns, "distance": rows + columns - 1, "query": rows, "key": columns}
        self._lines, self._read = lines[self._line], tuple(self._shape[:3])
        self._summed = tuple(size // read for size, read in zip(forward.q.shape, self._read, strict=False))
        steps = math.prod(self._summed) * max(1, rows * columns // self._lines)
        wanted = _PROGRAMS_EACH * gpu.multiprocessors // (self._lines * math.prod(self._read))
        self._splits = max(1, min(wanted, steps // 4))
        self.can_write = self._as_strides is not None and self._splits == 1 and self._line in ("matrix", *load.reads)

    def write(self, gradient: TensorRef) -> None:
        if math.prod(self._shape) < math.prod(gradient.shape):
            self._plan.run(Tensor.zero_, gradient)
        target = self._reached(gradient, 0, self._shape[3])
        self._launch(target, target.shape[0] * target.strides[0], 0, self._lines)

    def add(self, total: TensorRef) -> None:
        if self._line == "matrix":
            row_tile = self._splits * math.prod(self._read) * self._keys * self._tiling.owned
            at_once = max(1, _MAX_STAGED // row_tile)
            for first in range(0, self._query_tiles, at_once):
                self._add_rows(total, range(first, min(first + at_once, self._query_tiles)))
            return
        diagonals = (self._tiling.owned, self._queries + self._keys - 1)
        matrix = {"distance": diagonals, "query": (self._queries, 1), "key": (1, self._keys)}[self._line]
        parts = self._plan.zeros("learned_parts", (self._splits, *self._read, *matrix), torch.float32)
        self._launch_parts(parts, 0, self._lines)
        if self._line == "distance":
            self._plan.run(learned_sums.scatter_diagonals, total, parts, self._offset, WholeCall())
        else:
            self._add_parts(total, parts, 0, self._shape[3])

    def _add_rows(self, total: TensorRef, tiles: range) -> None:
        first, stop = tiles.start * self._tiling.owned, min(tiles.stop * self._tiling.owned, self._queries)
        parts = self._plan.buffer("learned_parts", (self._splits, *self._read, stop - first, self._keys), torch.float32)
        self._launch_parts(parts, tiles.start * self._key_tiles, len(tiles) * self._key_tiles)
        self._add_parts(total, parts, first, stop - first)

    def _add_parts(self, total: TensorRef, parts: TensorRef, first_query: int, queries: int) -> None:
        if self._as_strides is None:
            self._plan.run(learned_sums.scatter_parts, total, parts, self._offset, first_query, WholeCall())
        else:
            self._plan.run(learned_sums.add_parts, self._reached(total, first_query, queries), parts)

    def _reached(self, tensor: TensorRef, first_query: int, queries: int) -> TensorRef:
        """The elements that these queries load, shaped (batch, head, group, query, key)."""
        assert self._as_strides is not None
        strides, start = self._as_strides
        return view(tensor, (*self._read, queries, self._shape[4]), strides, start + first_query * strides[3])

    def _launch_parts(self, parts: TensorRef, first_line: int, lines: int) -> None:
        self._launch(view(parts, parts.shape[1:]), parts.strides[0], first_line, lines)

    def _launch(self, target: TensorRef, split_stride: int, first_line: int, lines: int) -> None:
        run, tiling = self._run, self._tiling
        classes = (
            (run.schedules.classes, *broadcast_strides(run.plan, run.schedules.classes)) if run.schedules else (0,)
        )
        tiles = LearnedTiles(
            **vars(run.heads), rows=tiling.owned, keys=tiling.step, line=self._line, stages=tiling.stages
        )
        run.plan.launch(
            f"{__package__}.learned:fuseattn_backward_learned",
            lines * self._splits * math.prod(self._read),
            *run.operands,
            run.row_stats,
            run.grid,
            run.plan.operand(target),
            split_stride,
            LearnedWork._make((*self._read, *self._summed, lines, self._splits)),
            first_line,
            run.site.captured,
            classes,
            gradient_source(run.call.forward.spec, run.site.setting, self._load),
            Constants(tiles),
            **run.options(tiling),
        )
