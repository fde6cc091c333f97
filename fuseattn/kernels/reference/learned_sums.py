"""Torch's share in the gradient of a captured tensor.

`parts` is what the kernel summed, shaped (split, batch, head, group, query, key). `total` is the float32 gradient.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...ir.expr import AXES, Expr
from ..backward.call import Backward
from . import backward
from .blocks import along
from .scatter import scatter


def fill_by_blocks(call: Backward, slot: int) -> None:
    backward.run(replace(call, d_q=None, d_k=None, d_v=None, d_tensors={slot: call.d_tensors[slot]}))


def add_parts(reached: Tensor, parts: Tensor) -> None:
    """`reached` is a view of the total."""
    reached.add_(parts[0] if parts.shape == (1, *reached.shape) else parts.sum_to_size(reached.shape))


def scatter_parts(total: Tensor, parts: Tensor, offset: Expr, first_query: int, call: Backward) -> None:
    amounts = parts.sum(0) if len(parts) > 1 else parts[0]
    scatter(total, offset, amounts, _indices(parts, offset, first_query), call.forward.captured)


def scatter_diagonals(total: Tensor, parts: Tensor, offset: Expr, call: Backward) -> None:
    """The last axis of the parts is the distance from query to key, and the one before it is to be summed."""
    distance = torch.arange(1 - call.forward.q.shape[3], call.forward.k.shape[3], device=total.device).view(
        1, 1, 1, 1, -1
    )
    indices = _indices(parts, offset) | {"query": distance.neg().clamp(min=0), "key": distance.clamp(min=0)}
    scatter(total, offset, parts.sum((0, 4))[:, :, :, None], indices, call.forward.captured)


def _indices(parts: Tensor, offset: Expr, first_query: int = 0) -> dict[str, Tensor]:
    axes = enumerate(zip(AXES, (0, 0, 0, first_query, 0), parts.shape[1:], strict=False))
    return {
        axis: along(n, slice(first, first + size), parts.device)
        for n, (axis, first, size) in axes
        if axis in offset.reads
    }
