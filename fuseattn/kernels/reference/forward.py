"""Evaluates a call with torch: by its fused kernel where that gives the program's result, and else in blocks."""

from __future__ import annotations

import torch

from ...ir.evaluate import evaluate
from ...ir.reduction import SOFTMAX, WEIGHTED_SUM, KeyBlock
from ...ir.training import is_core
from ..call import Call, Matrix, Shifted
from . import fused, sdpa
from .blocks import Rows, all_rows, blocks, store_results


def run(call: Call) -> None:
    if call.device.type == "cuda" and not is_core(call.spec) and (backend := sdpa.backend_for(call)) is not None:
        sdpa.forward(call, backend)
        return
    with torch.autocast(call.device.type, enabled=False):
        for rows in fused.forward(call):
            by_blocks(call, rows)
    if call.copy is not None:
        call.copy.copy_(call.out)


def by_blocks(call: Call, rows: Rows) -> None:
    spec, reduction = call.spec, SOFTMAX if call.spec.has_softmax else WEIGHTED_SUM
    for block in blocks(call, rows):
        dropout_mask = (
            None if spec.dropout_mask is None else evaluate(spec.dropout_mask, block.leaves, call.captured, call.device)
        )
        state = reduction.partial(KeyBlock(block.scores, block.v, dropout_mask))  # it holds all its rows' keys
        store_results(call, block.rows, state)


def store_weights(call: Matrix) -> None:
    with torch.autocast(call.device.type, enabled=False):
        for block in blocks(call, all_rows(call)):
            call.out[block.rows] = block.scores


def store_shifted(call: Shifted) -> None:
    (queries, columns), keys = call.out.shape[3:], call.k.shape[3]
    key = call.first + torch.arange(columns, device=call.device) - torch.arange(queries, device=call.device)[:, None]
    with torch.autocast(call.device.type, enabled=False):
        products = (call.q @ call.k.mT).gather(4, key.clamp(0, keys - 1).expand_as(call.out))
    call.out.copy_(products.where((key >= 0) & (key < keys), 0))
