"""What runs around a compiled graph, where torch alone would give a wrong result without a word."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..call_checks import overlapping
from ..errors import warn_of_fallback
from ..passes.rewrite.aliasing import Hazards
from ..passes.trace.values import Source
from ..torch_private.autograd import compiled_autograd_node, next_autograd_number
from ..torch_private.dynamo import lazy_graph_module

Compiled = Callable[..., Any]
Getter = Callable[[Sequence[Any]], Tensor]  # from a call's inputs
_OVERLAP = "an input that an attention reads shares memory with one that is written"


@dataclass(frozen=True)
class Checks:
    """What each call of a compiled graph is checked for. A function from `aot_compile` is saved with it."""

    trains: bool  # whether the graph holds a site that trains
    hazards: Hazards

    @property
    def are_needed(self) -> bool:
        return self.trains or bool(self.hazards.pairs)

    def around(self, compiled: Compiled, original: fx.GraphModule) -> Compiled:
        """Where inputs overlap, the original runs. Compiling again would not help, as torch does not guard aliases."""

        def eager(*inputs: Any) -> Any:
            warn_of_fallback(f"{_OVERLAP}, so this call is eager")
            return original(*inputs)

        def getter(source: Source) -> Getter:
            if isinstance(source, int):
                return operator.itemgetter(source)
            return lambda _: operator.attrgetter(source)(original)

        return self._checked(compiled, list(map(getter, self.hazards.sources)), eager)

    def once_loaded(self, compiled: Compiled) -> Compiled:
        """The original graph is not saved. Its attributes are, as copies that no input can overlap."""

        def refuse(*_: Any) -> Any:
            raise ValueError(f"{_OVERLAP}, which a loaded function cannot run: pass a clone")

        def getter(source: Source) -> Getter:
            return operator.itemgetter(source) if isinstance(source, int) else lambda _: torch.empty(0)

        return self._checked(compiled, list(map(getter, self.hazards.sources)), refuse)

    def _checked(self, compiled: Compiled, getters: Sequence[Getter], on_overlap: Compiled) -> Compiled:
        call, pairs = _with_first_derivatives_only(compiled) if self.trains else compiled, self.hazards.pairs

        def run(*inputs: Any) -> Any:
            return (call if overlapping([get(inputs) for get in getters], pairs) is None else on_overlap)(*inputs)

        return run if pairs else call


def snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graphs, which shares all else."""
    twin = lazy_graph_module(module, copy.deepcopy(module.graph))
    twin.meta.update(module.meta)  # a checkpoint's body keeps its policy there
    for name, part in module.named_children():
        if isinstance(part, fx.GraphModule):
            setattr(twin, name, snapshot(part))
    return twin


def trains_attention(module: fx.GraphModule) -> bool:
    """Whether it holds a site that trains, which may also come from `fuse`."""
    names = "trainable_attention", "attention_forward", "sharded_attention"
    targets = [getattr(torch.ops.fuseattn, name).default for name in names]
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=target) for graph in graphs for target in targets)


def _with_first_derivatives_only(compiled: Compiled) -> Compiled:
    """AOTAutograd's gradients have no history, or only a part of it, so a second derivative would count as zero."""

    def run(*inputs: Any) -> Any:
        start = next_autograd_number()
        results = compiled(*inputs)
        given = results if isinstance(results, (tuple, list)) else [results]
        if node := compiled_autograd_node(itertools.chain(given, inputs), start):
            node.register_prehook(_refuse_to_create_graph)
        return results

    return run


def _refuse_to_create_graph(_: object) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "fused attention has no second derivative, so create_graph=True cannot pass through this compiled graph: "
            "run the model uncompiled for that"
        )
