"""Finds the tensor behind a matmul's operand, before it was repeated, copied, cast or scaled."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ...ir.build import is_moderate
from ..index.builder import ExprBuilder
from ..index.gathers import GATHERS
from ..index.maps import Index, Indexer, Variable
from ..index.pointwise import Unsupported
from ..index.strided import View, view_of
from ..index.views import broadcast, replaced, source_of
from ..sharding.placements import is_read_by_shards
from ..trace import refusal
from ..trace.values import Value

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MAX_STEPS = 48


@dataclass(frozen=True)
class Operand:
    view: View
    dtype: torch.dtype  # the narrowest that it passed through, which holds it exactly
    scale: float  # the constant that it was multiplied by
    bypassed: tuple[Value, ...]  # the operators between the view and the matmul, which the kernel makes unnecessary

    @property
    def stops_gradients(self) -> bool:
        return any(value.stops_gradients for value in self.bypassed)


def find_operand(indexer: Indexer, value: Value, index: Index, features: list[Variable]) -> Operand:
    """The smallest tensor that the operand can be read from, and of those one with adjacent features."""
    if value.dtype not in FLOATS:
        raise refusal.unsupported_dtype(value)
    state = Operand(View(value, ()), value.dtype, 1.0, ())
    found: list[Operand] = []
    not_local: set[Value] = set()  # DTensors of which a rank would need more than its own shard
    for _ in range(_MAX_STEPS):
        if view := view_of(indexer, state.view.value, index):
            found.append(replace(state, view=view))
            if not is_read_by_shards(indexer, view.value, index):
                not_local.add(view.value)
        if (earlier := _step_back(indexer, state, index)) is None:
            break
        state, index = earlier
    if not found:
        raise refusal.irregular_layout()

    def cost(operand: Operand) -> tuple[bool, int, bool, int]:
        adjacent = not features or operand.view.strides.get(features[-1]) == 1
        elements = indexer.sizes.count(v.size for v in operand.view.variables)
        return operand.view.value in not_local, elements, not adjacent, -len(operand.bypassed)

    return min(found, key=cost)


def _step_back(indexer: Indexer, state: Operand, index: Index) -> tuple[Operand, Index] | None:
    value = state.view.value
    if value.op is None or value.replaced or value.hides_gradients:
        return None
    source = source_of(indexer, value, index) or _gathered_from(indexer, value, index)
    source = source or _part_of(indexer, value, index)
    if value.name == "_to_copy" and value.inputs[0].fake.device == value.fake.device:
        before = value.inputs[0].dtype
        was_widened = any(later.dtype != state.dtype for later in state.bypassed)
        keeps_rounding = before.itemsize < state.dtype.itemsize or before == state.dtype or not was_widened
        if before in FLOATS and keeps_rounding and {before, state.dtype} != {torch.float16, torch.bfloat16}:
            source = value.inputs[0], index
            state = replace(state, dtype=min(before, state.dtype, key=lambda dtype: dtype.itemsize))
    elif value.name in ("mul", "div") and value.dtype == state.dtype:  # or the unscaled value might overflow its cast
        source, factor = _unscaled(indexer, value, index)
        state = replace(state, scale=state.scale * factor)
    if source is None or not is_moderate(state.scale):
        return None
    return replace(state, view=View(source[0], ()), bypassed=(*state.bypassed, value)), source[1]


def _gathered_from(indexer: Indexer, value: Value, index: Index) -> tuple[Value, Index] | None:
    """A gather by a regular pattern, as when heads are repeated by `k[:, arange(heads) // group]`."""
    if value.name not in GATHERS:
        return None
    try:
        source, at = GATHERS[value.name](ExprBuilder(indexer), value, index)
    except Unsupported:
        return None
    return (source, at) if all(isinstance(atom, Variable) for position in at for atom in position.terms) else None


def _part_of(indexer: Indexer, value: Value, index: Index) -> tuple[Value, Index] | None:
    """The one input of a concatenation that the index stays within."""
    if value.name != "cat" or any(len(part.shape) != len(index) for part in value.named["tensors"]):
        return None
    axis, start = value.named["dim"] % len(index), 0
    for part in value.named["tensors"]:
        if part.dtype == value.dtype and indexer.within(index[axis] + -start, 0, part.shape[axis]):
            return part, replaced(index, axis, index[axis] + -start)
        start += part.shape[axis]
    return None


def _unscaled(indexer: Indexer, value: Value, index: Index) -> tuple[tuple[Value, Index] | None, float]:
    if value.named.get("rounding_mode") is None:
        for tensor, other in (value.args[:2], value.args[1::-1])[: 2 if value.name == "mul" else 1]:
            small = not isinstance(other, Value) or not set(other.shape) - {1}
            if isinstance(tensor, Value) and tensor.dtype == value.dtype and small:
                try:
                    constant = ExprBuilder(indexer).argument(other, index)
                except Unsupported:
                    continue
                if constant.is_const and is_moderate(constant.number):
                    factor = constant.number if value.name == "mul" else 1 / constant.number
                    return (tensor, broadcast(index, tensor)), factor
    return None, 1.0
