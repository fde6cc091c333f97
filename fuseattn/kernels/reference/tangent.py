"""The forward-mode derivative, in blocks of queries. `ir/tangents.py` has the equations."""

from __future__ import annotations

import torch

from ...ir.build import substitute
from ...ir.evaluate import evaluate
from ...ir.expr import variable
from ...ir.reduction import shifted_exp
from ...ir.tangents import D_DOTS, score_tangent
from ...ir.training import row_factor
from ...ir.weights import as_computed
from ..call import Tangent
from .blocks import Block, all_rows, blocks


def run(call: Tangent) -> None:
    with torch.autocast(call.device.type, enabled=False):
        for block in blocks(call, all_rows(call)):
            _store_block(call, block)


def _store_block(call: Tangent, block: Block) -> None:
    spec, rows = call.spec, block.rows
    d_k, d_v = (x[rows[0], rows[1], :, block.keys].float() for x in (call.d_k, call.d_v))
    k, v = block.k[:, :, None], block.v[:, :, None]
    row_max, row_sum = call.statistics[(*rows, slice(2))].split(1, -1)
    d_dots = call.d_q[rows].float() @ k.mT + block.q @ d_k.mT
    leaves = block.leaves | {"row_max": row_max, "row_sum": row_sum, "weighted": d_dots}  # which no score reads
    tangent = substitute(score_tangent(as_computed(spec.score), dict(call.slots)), {D_DOTS: variable("weighted")})
    d_weights, factor = (evaluate(x, leaves, call.captured, call.device) for x in (tangent, row_factor(spec)))
    weights, d_weights = block.scores, d_weights.expand_as(d_dots)
    if spec.has_softmax:
        weights = shifted_exp(weights, row_max)
        d_weights = (weights * d_weights).masked_fill_(weights == 0, 0.0)
    call.row_out[rows] = d_sum = d_weights.sum(-1, keepdim=True)
    if spec.dropout_mask is not None:
        is_kept = evaluate(spec.dropout_mask, leaves, call.captured, call.device)
        weights, d_weights = weights * is_kept, d_weights * is_kept
    total = (d_weights @ v + weights @ d_v) * factor
    if spec.has_softmax:
        total = (total - call.primal[rows] * (d_sum / row_sum)).masked_fill_(factor == 0, 0.0)
    call.out[rows] = total
