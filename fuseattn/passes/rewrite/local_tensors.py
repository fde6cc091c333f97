"""The nodes that unwrap a site's DTensors and wrap its results. Neither communicates."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from ..index.strided import View
from ..sharding.placements import distributed
from ..sharding.shards import Sharding
from ..trace.refusal import Refusal
from ..trace.values import Value
from .emit import Emitter


def unwrapped(emit: Emitter, value: Value, sharding: Sharding) -> fx.Node:
    """What the operator reads of a value on this rank."""
    if distributed(value) is None:
        if sharding.variables and emit.trains and value.fake.requires_grad:
            raise Refusal(
                "a plain tensor beside its sharded ones needs a gradient", "make that a replicated DTensor", value
            )
        return emit.saved(value)
    from torch.distributed.tensor import DTensor, Partial

    # A rank finds the gradient of a replicated tensor from its own part of the scores alone.
    placements = enumerate(value.fake.placements)  # type: ignore[attr-defined]
    gradient = [Partial() if n in sharding.variables and one.is_replicate() else one for n, one in placements]

    def to_local(tensor: DTensor) -> Tensor:
        return tensor.to_local(grad_placements=gradient)

    return emit.saved(value, to_local)


def wrapped(emit: Emitter, node: fx.Node, view: View, sharding: Sharding) -> fx.Node:
    """The value, with eager's placements, from this rank's part of it."""
    if (eager := distributed(view.value)) is None:
        return node
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, wanted, axes = eager.device_mesh, eager.placements, sharding.axes_in(view)
    placements = tuple(Shard(axes[n]) if n in axes else Replicate() for n in range(mesh.ndim))

    def from_local(local: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        whole = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))
        # They differ only where eager moved the scores or the operands to arrive at its own.
        return whole if placements == wanted else whole.redistribute(mesh, wanted)

    return emit.call(from_local, node, emit.shape(view.value.shape), emit.shape(view.value.strides))
