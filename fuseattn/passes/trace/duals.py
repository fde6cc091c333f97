"""Traces forward-mode differentiation as its primal program alone, which is all that the FX graph spells out.

The tangents then come from the operators' own rules. Left to run, theirs would pass for other uses of the weights.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from ...torch_private.fakes import example_of
from .recorder import Recorder
from .values import Value

_LEFT_OUT = ("_jvp_increment_nesting", "_jvp_decrement_nesting")


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def is_first_order(graph: fx.Graph) -> bool:
    """Whether it makes its own dual tensors, under no other transform of torch.func."""
    counts, depth = Counter(map(_name, graph.nodes)), 0
    for name in map(_name, graph.nodes):
        depth += (name == _LEFT_OUT[0]) - (name == _LEFT_OUT[1])
        if depth > 1:
            return False
    return counts["_make_dual"] > 0 and not (counts["_vmap_increment_nesting"] or counts["_grad_increment_nesting"])


class Primals:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._takes_gradients = False  # whether any tangent so far does
        self.tangents: list[Value] = []  # that the graph unpacks

    def stands_in_for(self, node: fx.Node) -> bool:
        return _name(node) in (*_LEFT_OUT, "_make_dual", "_unpack_dual", "_unwrap_for_grad")

    def result_of(self, node: fx.Node, args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        hands_on_a_tangent = _name(node) == "_unwrap_for_grad" and self._recorder.current(tensors[0]) in self.tangents
        self._recorder.mark_escaping([] if hands_on_a_tangent else tensors)
        if _name(node) in _LEFT_OUT:
            return 1  # the level
        self._takes_gradients |= any(x.requires_grad for x in tensors[1:])
        primal = torch.ops.aten.alias.default(tensors[0])
        self._recorder.opaque(primal, [self._recorder.current(tensors[0])])
        if _name(node) != "_unpack_dual":
            return primal
        if example_of(node)[1] is None:
            return primal, None
        tangent = torch.empty_like(primal).requires_grad_(primal.requires_grad or self._takes_gradients).clone()
        self.tangents.append(self._recorder.opaque(tangent, []))
        return primal, tangent


def is_differentiated(tangents: list[Value]) -> bool:
    """Whether a gradient may flow back into any of them."""
    reached = [tangent for tangent in tangents if tangent.fake.requires_grad]
    seen = set(reached)
    for value in reached:  # the loop appends to it
        fresh = {user for user in value.users if not user.stops_gradients and user.dtype.is_floating_point} - seen
        seen |= fresh
        reached += fresh
    return any(value.escapes for value in reached)
