"""Erases what the fused operators made unnecessary, writes in place included.

Inductor would do so too, but only after tracing it, and a graph from `fuse` may never meet Inductor.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from ...call_checks import check_mode, check_tensor
from ...torch_private.operators import assert_async
from ..trace.values import Memory, Step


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
        has_effect = (not step.pure or not read.isdisjoint(step.writes)) if step else _is_check(node)
        if has_effect or node.op == "placeholder" or not needed.isdisjoint(node.users):
            needed.add(node)
            read.update(*map(memories, node.all_input_nodes))
    return needed


def _is_check(node: fx.Node) -> bool:
    return node.target is assert_async or node.target in (check_mode, check_tensor)


def prune(graph: fx.Graph, needed: set[fx.Node], dead_before: set[fx.Node]) -> None:
    """A node that was dead before the rewrite may have effects that the trace missed, so it stays if its inputs do."""
    kept = set(needed)
    for node in graph.nodes:
        if node in dead_before and kept.issuperset(node.all_input_nodes):
            kept.add(node)
    for node in reversed(graph.nodes):
        if node not in kept:
            graph.erase_node(node)
