"""Gives zeros, as eager does, to a tensor that a site's result is computed from but does not depend on.

The bias of `baddbmm(beta=0)` is one. No gradient at all would spare it weight decay, and DDP would find it unused.
"""

from __future__ import annotations

import torch
from torch import fx

from ..match.result import Match
from ..trace.values import Value
from .emit import Emitter
from .local_tensors import unwrapped

aten = torch.ops.aten


def with_zero_gradients(emit: Emitter, result: fx.Node, match: Match) -> fx.Node:
    for value in _unread(match) if match.trains else ():
        node = unwrapped(emit, value, match.attentions[0].sharding, is_operand=True)
        nothing = emit.call(aten.slice.Tensor, emit.call(aten.unsqueeze.default, node, 0), 0, 0, 0)
        zero = emit.call(aten.sum.default, nothing, dtype=match.result.value.dtype)
        result = emit.call(aten.sub.Tensor, result, zero)
    return result


def _unread(match: Match) -> list[Value]:
    """Where eager's gradients leave the site, other than through the operator's arguments."""
    inside = match.region | match.bypassed
    arguments = {value for attention in match.attentions for value in attention.inputs}
    reached, unread = [match.result.value], []
    seen = set(reached)
    for value in reached:  # the loop appends to it
        if value in arguments:
            continue
        if value not in inside:
            unread += [value] * value.fake.requires_grad
        elif not value.stops_gradients:
            fresh = [x for x in (*value.inputs, *value.ignored) if x.dtype.is_floating_point and x not in seen]
            seen.update(fresh)
            reached += fresh
    return unread
