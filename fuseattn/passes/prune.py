"""Erases what the fused operators made unnecessary, writes in place included.

Inductor would do so too, but only after tracing it, and a graph from `fuse` may never meet Inductor.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from .torch_private import assert_async
from .trace import Memory, Step


def needed_nodes(graph: fx.Graph, steps: Mapping[fx.Node, Step], origins: Mapping[fx.Node, fx.Node]) -> set[fx.Node]:
    """`origins` gives, for each new node that took another's place, that other node."""

    def memories(node: fx.Node) -> set[Memory]:
        while node in origins:
            node = origins[node]
        return steps[node].holds if node in steps else set()

    needed: set[fx.Node] = set()
    read = {memory for node in graph.find_nodes(op="placeholder") for memory in memories(node)}
    for node in reversed(graph.nodes):
        step = steps.get(node)
        has_effect = (not step.pure or not read.isdisjoint(step.writes)) if step else node.target is assert_async
        if has_effect or node.op == "placeholder" or not needed.isdisjoint(node.users):
            needed.add(node)
            read.update(*map(memories, node.all_input_nodes))
    return needed


def prune(graph: fx.Graph, needed: set[fx.Node], idle: set[fx.Node]) -> None:
    """Nodes that were `idle` all along may have effects that the trace cannot see, so they go only with an input."""
    kept = set(needed)
    for node in graph.nodes:
        if node in idle and kept.issuperset(node.all_input_nodes):
            kept.add(node)
    for node in reversed(graph.nodes):
        if node not in kept:
            graph.erase_node(node)
