"""Makes the ranks compile a frame again at the same calls, and with the same sizes dynamic.

Dynamo goes by a DTensor's local tensor, and an uneven shard may keep its size when the whole changes. That rank would
then run a stale graph, or reach the recompile limit alone, and its collectives would not match the others'.
"""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from .dynamo import guards_are_checked


def follow_global_sizes() -> None:
    """Guards each static size of the frame's DTensors. If one is dynamic and its shard is not, restarts the frame."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch.distributed.tensor import DTensor

    if not guards_are_checked():
        return
    restarts = False
    for argument in InstructionTranslator.current_tx().output.graphargs:
        if not argument.source or not isinstance(fake := argument.fake_tensor, DTensor):
            continue
        local = argument.example._local_tensor
        marked = getattr(local, "_dynamo_weak_dynamic_indices", ())
        for axis, size in enumerate(fake.shape):
            if is_concrete_int(size):
                source = TensorPropertySource(argument.source, TensorProperty.SIZE, axis)
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
            elif is_concrete_int(fake._local_tensor.shape[axis]) and axis not in marked:
                torch._dynamo.maybe_mark_dynamic(local, axis)
                restarts = True
    if restarts:
        raise TensorifyScalarRestartAnalysis  # the one restart that Dynamo lets a backend ask for
