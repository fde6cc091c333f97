"""Adds the gradient of a load to the tensor that it read."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ...ir.build import apply, linear, rewrite
from ...ir.evaluate import Captured, evaluate
from ...ir.expr import AXES, Expr, const


def offset_of(load: Expr, gradient: Tensor, captured: Captured) -> Expr:
    """Where the load's element lies in a contiguous gradient."""
    offset = const(0)
    for position, stride in zip(load.args, gradient.stride(), strict=True):
        offset = apply("add", offset, apply("mul", position, stride))
    return rewrite(offset, lambda expr: const(captured.scalars[expr.slot]) if expr.op == "scalar" else None)


def as_strides(offset: Expr, sizes: Mapping[str, int]) -> tuple[list[int], int] | None:
    """A stride for each of these axes and a start, if a view reaches the same elements, each once."""
    terms, start = linear(offset)
    strides = dict.fromkeys(sizes, 0)
    for atom, factor in terms.items():
        if atom.op not in AXES:
            return None
        strides[atom.op] += factor
    reach = 1
    for stride, size in sorted((strides[axis], size) for axis, size in sizes.items() if size > 1):
        if stride < reach:
            return None
        reach += stride * (size - 1)
    return [max(stride, 0) for stride in strides.values()], start


def scatter(total: Tensor, offset: Expr, amounts: Tensor, leaves: Mapping[str, Tensor], captured: Captured) -> None:
    """The amounts are summed over the axes that the offset ignores. torch's setting decides on a fixed order."""
    places = evaluate(offset, leaves, captured, total.device)
    places = places.expand(torch.broadcast_shapes(places.shape, [1] * amounts.dim()))
    total.view(-1).index_add_(0, places.flatten(), amounts.sum_to_size(places.shape).flatten())
