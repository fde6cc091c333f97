"""Keeps Inductor's own attention patterns off the softmaxes that remain.

Those patterns miscompile some of what we decline, such as a softmax over another axis. All of them end in the
softmax's `div.Tensor`, so the same division under another overload matches none.
"""

from __future__ import annotations

import torch
from torch import fx

from .inductor_pass import InductorPass

aten = torch.ops.aten


class DisableInductorSdpa(InductorPass):
    def run(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
            if getattr(node.args[0], "target", None) is aten.exp.default:
                with graph.inserting_before(node):
                    division = graph.call_function(aten.div.Tensor_mode, node.args, {"rounding_mode": None})
                node.replace_all_uses_with(division, propagate_meta=True)
                graph.erase_node(node)
