"""The nodes that unwrap a site's DTensors and wrap its results. They communicate only beside sharded keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..index.strided import View
from ..sharding.placements import distributed
from ..sharding.sequence import SequenceShards, shard_sizes
from ..sharding.shards import Sharding
from ..trace.refusal import Refusal
from ..trace.values import Value
from .emit import Emitter


def unwrapped(emit: Emitter, value: Value, sharding: Sharding, is_operand: bool = False) -> fx.Node:
    """What the operator reads of a value on this rank. Of the sequence, it wants all of a mask or bias."""
    sequence = sharding.sequence
    # A rank finds the gradient of a replicated tensor from its own part of the scores alone. With replicated
    # queries, the operator sums it over the ranks of the sequence.
    partial = {*sharding.variables, *([sequence.mesh_axis] if sequence and sequence.query else [])}
    if (given := distributed(value)) is None:
        if partial and emit.trains and value.fake.requires_grad:
            raise Refusal(
                "a plain tensor beside its sharded ones needs a gradient", "make that a replicated DTensor", value
            )
        return emit.saved(value)
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, gathered = given.device_mesh, sequence.mesh_axis if sequence and not is_operand else None
    placements = tuple(Replicate() if n == gathered else one for n, one in enumerate(given.placements))
    gradient = [Partial() if n in partial and one.is_replicate() else one for n, one in enumerate(placements)]
    moves = placements != given.placements

    def to_local(tensor: DTensor) -> Tensor:
        return (tensor.redistribute(mesh, placements) if moves else tensor).to_local(grad_placements=gradient)

    return emit.saved(value, to_local)


def wrapped(emit: Emitter, node: fx.Node, view: View, sharding: Sharding) -> fx.Node:
    """The value, with eager's placements, from this rank's part of it."""
    if (eager := distributed(view.value)) is None:
        return node
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, wanted, axes = eager.device_mesh, eager.placements, sharding.axes_in(view)
    placements = tuple(Shard(axes[n]) if n in axes else Replicate() for n in range(mesh.ndim))
    if sharding.sequence:
        node, placements = _towards_eagers(emit, node, view.value, sharding.sequence, placements)

    def from_local(local: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        whole = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
        # They differ only where eager moved the scores or the operands to arrive at its own.
        return whole if placements == wanted else whole.redistribute(mesh, wanted)

    return emit.call(from_local, node, emit.shape(view.value.shape), emit.shape(view.value.strides))


def _towards_eagers(
    emit: Emitter, node: fx.Node, value: Value, sequence: SequenceShards, placements: tuple[Any, ...]
) -> tuple[fx.Node, tuple[Any, ...]]:
    """Eager's way to a result over sharded keys often leaves it sharded by heads, or as a partial sum."""
    from torch.distributed.tensor import Partial, Shard

    eager, n = distributed(value), sequence.mesh_axis
    assert eager is not None
    own, wanted = placements[n], eager.placements[n]
    if own.is_replicate() and wanted == Partial():
        node = emit.call(torch.ops.fuseattn.as_partial.default, node, sequence.rank)
    elif wanted.is_partial():
        raise Refusal("eager would leave its result as a partial sum", "replicate its queries", value)
    elif type(own) is type(wanted) is Shard and wanted not in placements:
        old, new = ((one.dim, emit.shape(shard_sizes(value.shape[one.dim], sequence.ranks))) for one in (own, wanted))
        group = eager.device_mesh.get_group(n).group_name
        node = emit.call(torch.ops.fuseattn.reshard.default, node, *old, *new, group, sequence.rank)
    else:
        return node, placements
    return node, (*placements[:n], wanted, *placements[n + 1 :])
