"""Evaluates a call with torch: by its fused kernel where that gives the program's result, and else in blocks."""

from __future__ import annotations

import torch

from ...ir.evaluate import evaluate
from ...ir.reduction import SOFTMAX, WEIGHTED_SUM, KeyBlock
from ..call import Call, Matrix
from . import fused
from .blocks import all_rows, blocks, store_results


def run(call: Call) -> None:
    spec, reduction = call.spec, SOFTMAX if call.spec.has_softmax else WEIGHTED_SUM
    with torch.autocast(call.device.type, enabled=False):
        for block in (block for rows in fused.forward(call) for block in blocks(call, rows)):
            dropout_mask = (
                None
                if spec.dropout_mask is None
                else evaluate(spec.dropout_mask, block.leaves, call.captured, call.device)
            )
            state = reduction.partial(KeyBlock(block.scores, block.v, dropout_mask))  # it holds all its rows' keys
            store_results(call, block.rows, state)
    if call.copy is not None:
        call.copy.copy_(call.out)


def store_weights(call: Matrix) -> None:
    with torch.autocast(call.device.type, enabled=False):
        for block in blocks(call, all_rows(call)):
            call.out[block.rows] = block.scores
