"""What runs around a compiled graph, where torch alone would give a wrong result without a word."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..call_checks import overlapping
from ..errors import warn_of_fallback
from ..passes.rewrite.aliasing import Hazards

Compiled = Callable[..., Any]


def snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graphs, which shares all else."""
    twin = private.lazy_graph_module(module, copy.deepcopy(module.graph))
    for name, part in module.named_children():
        if isinstance(part, fx.GraphModule):
            setattr(twin, name, snapshot(part))
    return twin


def unless_inputs_overlap(compiled: Compiled, original: fx.GraphModule, hazards: Hazards) -> Compiled:
    """Runs the original in eager where they do. Compiling again would not help, as torch does not guard aliases."""

    def getter(source: int | str) -> Callable[[Sequence[Any]], Tensor]:
        if isinstance(source, int):
            return operator.itemgetter(source)
        return lambda _: operator.attrgetter(source)(original)

    getters = list(map(getter, hazards.sources))

    def run(*inputs: Any) -> Any:
        if overlapping([get(inputs) for get in getters], hazards.pairs) is None:
            return compiled(*inputs)
        warn_of_fallback(
            "an input that an attention reads shares memory with one that is written, so this call is eager"
        )
        return original(*inputs)

    return run


def trains_attention(module: fx.GraphModule) -> bool:
    """Whether it holds a site that trains, which may also come from `fuse`."""
    targets = torch.ops.fuseattn.trainable_attention.default, torch.ops.fuseattn.attention_forward.default
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=target) for graph in graphs for target in targets)


def with_first_derivatives_only(compiled: Compiled) -> Compiled:
    """AOTAutograd's gradients have no history, or only a part of it, so a second derivative would count as zero."""

    def run(*inputs: Any) -> Any:
        start = private.next_autograd_number()
        results = compiled(*inputs)
        given = results if isinstance(results, (tuple, list)) else [results]
        if node := private.compiled_autograd_node(itertools.chain(given, inputs), start):
            node.register_prehook(_refuse_to_create_graph)
        return results

    return run


def _refuse_to_create_graph(_: object) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "fused attention has no second derivative, so create_graph=True cannot pass through this compiled graph: "
            "run the model uncompiled for that"
        )
