"""Whether the operator can take a matched region's place in the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import networkx as nx

from ..trace import refusal
from ..trace.refusal import Refusal
from ..trace.values import Step, Trace, Value


def dependents(trace: Trace, replaced_values: Iterable[Value], region: Collection[Value], end: Step) -> set[Value]:
    """What is computed from the replaced values up to the end of the site, and so must be computed again after it."""

    def precedes_the_end(value: Value, user: Value) -> bool:
        # A subgraph's results belong to the step that called it, which began earlier.
        return value.step.number <= user.step.number <= end.number and user not in region

    early = nx.subgraph_view(trace.dataflow, filter_edge=precedes_the_end)
    depth = len(trace.values)  # or networkx counts the view's nodes, once for each site
    return {found for value in replaced_values for found in nx.dfs_preorder_nodes(early, value, depth)}


def check_read_late(stale: Collection[Value], trace: Trace, end: Step) -> None:
    """A call with effects stays where it is, and before the site's end it would keep the eager weights alive."""
    for value in stale:
        readers = (trace.steps.get(user) for home, _ in value.homes for user in home.users)
        if any(step and step.number <= end.number and not step.pure for step in readers):
            hint = "move that call after the second matmul"
            raise Refusal("a call with side effects reads its weights before the second matmul", hint, value)


def check_replaceable(
    stale: Collection[Value], inputs: Iterable[Value], region: Collection[Value], end: Step, trains: bool
) -> None:
    """The region must be convex: no path may leave it and come back as an input."""
    if any(value in stale for value in inputs):
        raise Refusal("an operand of the second matmul depends on the softmax")
    for value in stale:
        overwrites_another = (
            value in value.memory.writes and value.memory.values[0] not in stale and value not in region
        )
        if overwrites_another or any(value.step.number < step.number <= end.number for step in value.memory.changes):
            raise Refusal("its result or a statistic of its scores is written in place", "use a new tensor", value)
    steps = {value.step for value in (*region, *stale)}
    if any(step.node.graph is not end.node.graph for step in steps):
        raise refusal.crosses_subgraph()
    for value in stale:
        if value.fake.requires_grad and not trains:
            raise refusal.mixed_grad_modes(value)
        if value.hides_gradients:
            raise refusal.unsupported(value)
