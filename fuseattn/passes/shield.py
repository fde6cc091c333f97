"""Keeps Inductor's own attention patterns off the softmaxes that remain.

Those patterns miscompile some of what we decline, such as a softmax over another axis. All of them end in the
softmax's `div.Tensor`, so the same division under another overload matches none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from .torch_private import custom_pass_base

aten = torch.ops.aten


class Shield(custom_pass_base()):  # type: ignore[misc]
    def __init__(self, earlier: Any, version: bytes) -> None:
        """`earlier` is what the user set for the same hook: nothing, a pass or a list of them."""
        self._earlier = list(earlier) if isinstance(earlier, (list, tuple)) else [earlier] if earlier else []
        self._version = version

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
            if getattr(node.args[0], "target", None) is aten.exp.default:
                with graph.inserting_before(node):
                    division = graph.call_function(aten.div.Tensor_mode, node.args, {"rounding_mode": None})
                node.replace_all_uses_with(division, propagate_meta=True)
                graph.erase_node(node)

    def uuid(self) -> Any:
        """None, which turns the caches off, if the user's pass cannot be identified."""
        others = [getattr(earlier, "uuid", lambda: None)() for earlier in self._earlier]
        return None if None in others else (self._version, *others)
