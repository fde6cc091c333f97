"""The backward pass with torch: by its fused kernel where that gives the program's gradients, and else in blocks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...ir.derivatives import derivative
from ...ir.evaluate import evaluate
from ...ir.expr import SCORE, Expr
from ...ir.reduction import shifted_exp
from ...ir.training import row_factor
from ...ir.weights import as_computed
from ..backward.call import Backward
from . import fused
from .blocks import Block, Rows, all_rows, blocks
from .scatter import offset_of, scatter


def run(call: Backward) -> None:
    with torch.autocast(call.device.type, enabled=False):
        if not fused.backward(call):
            _by_blocks(call)


def _by_blocks(call: Backward) -> None:
    """Each gradient is summed in float32."""
    d_q, d_k, d_v = (None if d is None else _zeros(d) for d in (call.d_q, call.d_k, call.d_v))
    totals = Backward(
        call.forward, call.d_out, call.d_sum, d_q, d_k, d_v, {n: _zeros(d) for n, d in call.d_tensors.items()}
    )
    add_blocks(totals, all_rows(call.forward))
    for gradient, total in zip(call.gradients, totals.gradients, strict=True):
        gradient.copy_(total)


def add_blocks(totals: Backward, rows: Rows) -> None:
    """Adds what these rows give to gradients in float32."""
    for block in blocks(totals.forward, rows):
        _add_block(totals, block)


def _zeros(gradient: Tensor) -> Tensor:
    return (
        gradient.zero_() if gradient.dtype == torch.float32 else gradient.new_zeros(gradient.shape, dtype=torch.float32)
    )


def _add_block(call: Backward, block: Block) -> None:
    forward, rows = call.forward, block.rows
    spec, keys = forward.spec, (rows[0], rows[1], 0, block.keys)
    row_max, row_sum = forward.row_out[(*rows, slice(2))].split(1, -1)
    leaves = block.leaves | {"row_max": row_max, "row_sum": row_sum}

    def value(expr: Expr) -> Tensor:
        return evaluate(expr, leaves, forward.captured, row_max.device)

    factor = value(row_factor(spec))
    idle = (row_sum == 0) | (factor == 0)
    weights = (shifted_exp(block.scores, row_max) * factor).masked_fill_(idle, 0) if spec.has_softmax else block.scores
    dropout_mask = None if spec.dropout_mask is None else value(spec.dropout_mask)
    d_out = call.d_out[rows].float()
    if call.d_v is not None:
        call.d_v[keys] += (weights if dropout_mask is None else weights * dropout_mask).flatten(
            2, 3
        ).mT @ d_out.flatten(2, 3)
    if call.d_q is None and call.d_k is None and not call.d_tensors:
        return
    d_weights = (d_out.flatten(2, 3) @ block.v.mT).view_as(weights)
    d_weights = d_weights if dropout_mask is None else d_weights * dropout_mask
    d_sum = 0.0 if call.d_sum is None else call.d_sum[rows]
    if spec.has_softmax:
        delta = ((weights * d_weights).sum(-1, keepdim=True) / row_sum - d_sum) / factor
        d_scores = d_weights.sub_(delta.masked_fill_(idle, 0.0)).mul_(weights)
    else:
        d_scores = d_weights.add_(d_sum)

    def through(source: Expr) -> Tensor:
        by_source = value(derivative(as_computed(spec.score), source).over(1.0))
        return (d_scores * by_source).masked_fill_(block.scores == -math.inf, 0.0)

    if call.d_q is not None or call.d_k is not None:
        d_dots = through(SCORE).flatten(2, 3)
        if call.d_q is not None:
            call.d_q[rows] = (d_dots @ block.k).view_as(block.q)
        if call.d_k is not None:
            call.d_k[keys] += d_dots.mT @ block.q.flatten(2, 3)
    for load in call.learned:
        total = call.d_tensors[load.slot]
        scatter(total, offset_of(load, total, forward.captured), through(load), leaves, forward.captured)
