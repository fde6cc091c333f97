"""Emits the second passes of a site, and what takes their results to the values that other code reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from ...ir.policy import Policy
from ...ir.text import spec_text
from ..match.readouts import KEY_AXIS, QUERY_AXIS, Readout
from ..match.result import Attention
from .emit import Emitter

aten = torch.ops.aten


def emit_readouts(
    emit: Emitter, attention: Attention, rows: fx.Node, tf32: bool, policy: Policy, tile: Sequence[int]
) -> None:
    """`rows` holds the site's row outputs."""
    outputs = attention.spec.row_outputs
    for readout in attention.readouts:
        if readout.spec is None:
            assert readout.row_output is not None
            array = emit.call(aten.select.int, rows, 4, outputs.index(readout.row_output))
        else:
            state = [emit.call(aten.select.int, rows, 4, len(outputs) + n) for n in (-2, -1)]
            inherited = Policy(batch_invariant=policy.batch_invariant, uncalibrated=policy.uncalibrated)
            text = spec_text(replace(readout.spec, tf32=tf32), inherited)
            array = _second_pass(emit, attention, readout, state, text, tile)
        emit.known[readout.value] = _as_value(emit, readout, array)


def _second_pass(
    emit: Emitter, attention: Attention, readout: Readout, state: list[fx.Node], spec: str, tile: Sequence[int]
) -> fx.Node:
    def detached(node: fx.Node, stops: bool = False) -> fx.Node:
        return emit.call(aten.detach.default, node) if emit.trains and (stops or not readout.trains) else node

    assert readout.slots is not None
    operands = [
        emit.arranged(emit.saved(view.value), view, readout.axes.of_operand(n), attention.dtypes[n], range(3 * n, 5))
        for n, view in enumerate(readout.operands)
    ]
    q, k = (
        detached(node, operand.stops_gradients) for node, operand in zip(operands, attention.operands, strict=False)
    )
    tensors = [emit.on_device(emit.saved(value), value, attention.device) for value in readout.slots.tensors]
    arguments = q, k, [*map(detached, (*tensors, *state))], emit.shape(readout.slots.scalars), spec
    if readout.summed_axis is None:
        return emit.call(torch.ops.fuseattn.weights.default, *arguments)
    is_masked = readout.spec is not None and readout.spec.score.op == "where"
    return emit.call(torch.ops.fuseattn.weight_sums.default, *arguments, readout.summed_axis, [*tile] * is_masked)


def _as_value(emit: Emitter, readout: Readout, array: fx.Node) -> fx.Node:
    value, groups = readout.value, [*readout.axes.rows, readout.axes.key]
    if (summed := KEY_AXIS if readout.spec is None else readout.summed_axis) in (QUERY_AXIS, KEY_AXIS):
        groups[summed] = ()
    node = emit.shaped_like(array, groups, readout.array)
    if readout.reduces:
        node = emit.call(value.op, node, *value.args[1:], **{k: x for k, x in value.kwargs.items() if k != "dtype"})
        node = emit.call(aten.div.Tensor, node, emit.size(readout.divisor)) if readout.divisor != 1 else node
        node = emit.call(aten.to.dtype, node, value.dtype)
    node = emit.with_strides_of(node, value)
    return emit.call(aten.detach.default, node) if emit.trains and not value.fake.requires_grad else node
