"""The reference meaning of an expression, on tensors that broadcast against each other."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .dtypes import TORCH_DTYPES, DType
from .expr import Expr, walk
from .table import OPS

_WIDEST = (torch.float32, torch.int64, torch.bool)


@dataclass(frozen=True)
class Captured:
    """What the slots of a spec's loads and scalars refer to."""

    tensors: Sequence[Tensor] = ()
    scalars: Sequence[int] = ()


def evaluate(root: Expr, leaves: Mapping[str, Tensor], captured: Captured, device: torch.device) -> Tensor:
    """Floats come back as float32 and integers as int64."""
    values: dict[Expr, Tensor] = {}
    for expr, last_used in _steps(root):
        args = [values[arg] for arg in expr.args]
        if expr.op in ("const", "scalar"):
            number = expr.number if expr.is_const else captured.scalars[expr.slot]
            value = torch.full((), number, dtype=TORCH_DTYPES[expr.dtype], device=device)
        elif expr.op == "load":
            # A 0-d index would be read on the host.
            value = captured.tensors[expr.slot][tuple(at if at.dim() else at[None] for at in args)]
        elif expr.op == "div" and expr.args[1].is_const:
            value = args[0] / expr.args[1].number  # eager rounds differently for a Python number on a GPU
        elif expr.op in ("tile_min", "tile_max"):
            value = (torch.amin if expr.op == "tile_min" else torch.amax)(args[0], -2, keepdim=True)
        else:
            value = OPS[expr.op].evaluate(*args) if args else leaves[expr.op]
        values[expr] = _held(value, expr.dtype)
        for arg in last_used:
            del values[arg]
    return values[root]


@functools.lru_cache(maxsize=1024)
def _steps(root: Expr) -> list[tuple[Expr, set[Expr]]]:
    """Each node in order, with those of its arguments that no later node reads."""
    order = walk(root)
    last_reader = {arg: expr for expr in order for arg in expr.args}
    return [(expr, {arg for arg in expr.args if last_reader[arg] is expr}) for expr in order]


def _held(value: Tensor, dtype: DType) -> Tensor:
    if value.dtype == TORCH_DTYPES[dtype] and value.dtype in _WIDEST:
        return value
    rounded = value.to(TORCH_DTYPES[dtype])
    return rounded.float() if dtype.is_float else rounded.long() if dtype.is_int else rounded


def fold(root: Expr, leaves: Mapping[str, int], scalars: Sequence[int]) -> int:
    """An integer expression of integers, with no loads, in plain Python."""
    values: dict[Expr, int] = {}
    for expr in walk(root):
        if expr.args:
            values[expr] = OPS[expr.op].fold(*(values[arg] for arg in expr.args))
        elif expr.op == "scalar":
            values[expr] = scalars[expr.slot]
        else:
            values[expr] = expr.value_as(int) if expr.is_const else leaves[expr.op]
    return values[root]
