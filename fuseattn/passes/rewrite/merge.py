"""The merge of `ir/reduction.py` in torch operators: from the parts of a softmax to their shares of the weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import fx

from ..match.result import Attention
from .emit import Emitter

aten = torch.ops.aten


def shares(emit: Emitter, attentions: Sequence[Attention], statistics: Sequence[fx.Node]) -> list[fx.Node]:
    """Both the statistics and the results have the axes of each attention's own operator."""
    parts = [attention.part for attention in attentions if attention.part]
    maxima, sums = (
        [
            emit.shaped_like(emit.call(aten.select.int, node, 4, n), attention.axes.rows, part.rows)
            for attention, part, node in zip(attentions, parts, statistics, strict=True)
        ]
        for n in range(2)
    )
    row_max = functools.reduce(functools.partial(emit.call, aten.maximum.default), maxima)
    row_max = emit.call(aten.masked_fill.Scalar, row_max, emit.call(aten.eq.Scalar, row_max, -math.inf), 0)
    masses = [
        emit.call(aten.mul.Tensor, own_sum, emit.call(aten.exp.default, emit.call(aten.sub.Tensor, own_max, row_max)))
        for own_max, own_sum in zip(maxima, sums, strict=True)
    ]
    total = functools.reduce(functools.partial(emit.call, aten.add.Tensor), masses)
    if parts[0].rows.value.name == "_safe_softmax":
        total = emit.call(aten.masked_fill.Scalar, total, emit.call(aten.eq.Scalar, total, 0), 1)
    return [
        emit.regrouped(emit.call(aten.div.Tensor, mass, total), part.rows, (*attention.axes.rows, ()))
        for attention, part, mass in zip(attentions, parts, masses, strict=True)
    ]
