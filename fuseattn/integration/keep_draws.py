"""Makes the backward pass see the forward pass's random numbers, whatever the `activation_memory_budget`.

Under a small budget the partitioner recomputes random operators. It restores the generator only for a checkpoint's,
so dropout would get another mask in the backward pass. What must be saved instead is a seed for each draw.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ..torch_private.autograd import activation_memory_budget, set_activation_memory_budget
from ..torch_private.operators import OpOverload, named_arguments
from .inductor_pass import InductorPass

_LEAST_BUDGET = 1e-9  # at zero the partitioner saves the inputs alone, whatever is marked


class KeepDraws(InductorPass):
    def run(self, graph: fx.Graph) -> None:
        budget = activation_memory_budget(graph)
        draws = [node for node in graph.nodes if _draws(node) and "recompute" not in node.meta] if budget < 1 else []
        for node in draws:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if draws and budget == 0:
            set_activation_memory_budget(graph, _LEAST_BUDGET)


def _draws(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    return named_arguments(node.target, node.args, node.kwargs).get("dropout_p") != 0
