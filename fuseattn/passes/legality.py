"""Whether a matched region can be replaced: nothing else may need what the kernel never stores."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import networkx as nx

from ..ir.expr import Expr
from . import normalisers, refusal
from .contractions import Candidate
from .index import ZERO, Index
from .lift import Lifter
from .operands import View, view_of
from .pointwise import Unsupported, is_pointwise
from .refusal import Refusal
from .trace import Step, Value
from .views import replaced

_COPIES = ("clone", "alias", "detach")


def statistics_read_outside(lifter: Lifter, region: set[Value], candidate: Candidate) -> dict[View, Expr]:
    """The reductions of the row that other code reads, such as a log-sum-exp. Any other use of the scores is refused.

    Elementwise operators on the way to such a reduction join `region`.
    """
    indices: dict[Value, Index] = {}
    for (value, index), lifted in lifter.lifted.items():
        if value in region and ("key" in lifted.reads or value not in indices):
            indices[value] = index
    statistics: dict[View, Expr] = {}
    pending = sorted(region - {candidate.second.result}, key=lambda value: value.position)
    for value in pending:  # which grows
        outside = [user for user in value.live_users() if user not in region]
        if not outside and not value.escapes:
            continue
        expr = lifter.lift(value, indices[value]) if value in indices else None
        view = view_of(lifter.indexer, value, indices[value]) if expr else None
        if expr and view and "key" not in expr.reads and expr.dtype.is_float and _covers(lifter, view):
            statistics[view] = expr
            continue
        what = "weights" if value.position >= candidate.normalisers[0].position else "scores"
        if value.escapes or view is None or not _covers(lifter, view):
            raise refusal.weights_escape(value if value.escapes else outside[0], what, value.escapes)
        for user in outside:
            indices[user] = _index_of_user(user, value, indices[value], what)
            region.add(user)
            lifter.interior.add(user)
            pending.append(user)
    return statistics


def _index_of_user(user: Value, value: Value, index: Index, what: str) -> Index:
    if normalisers.is_reduction(user) and user.shape != value.shape:
        try:
            axis = normalisers.reduced_axis(user)
        except Unsupported:
            raise refusal.weights_escape(user, what, returned=False) from None
        if any(variable.is_key for variable in index[axis].variables):
            return replaced(index, axis, *([ZERO] if len(user.shape) == len(index) else []))
    elif user.shape == value.shape and (is_pointwise(user) or user.name in _COPIES):
        return index
    raise refusal.weights_escape(user, what, returned=user.is_view and user.escapes)


def _covers(lifter: Lifter, view: View) -> bool:
    """Whether the view holds every element of its value."""
    sizes = lifter.indexer.sizes
    return sizes.count(variable.size for variable in view.variables) == sizes.count(view.value.shape)


def dependents(replaced_values: Collection[Value], region: Collection[Value], end: Step) -> set[Value]:
    """What is computed from the replaced values up to the end of the site, and so must be computed again after it."""
    graph = nx.DiGraph()
    graph.add_nodes_from(replaced_values)
    pending = list(replaced_values)
    for value in pending:  # which grows
        users = [u for u in value.live_users() if u.step.number <= end.number and u not in region]
        pending += [user for user in users if user not in graph]
        graph.add_edges_from((value, user) for user in users)
    return set(replaced_values).union(*(nx.descendants(graph, value) for value in replaced_values))


def check_replaceable(stale: Collection[Value], inputs: Iterable[Value], region: Collection[Value], end: Step) -> None:
    if any(value in stale for value in inputs):
        raise Refusal("an operand of the second matmul depends on the softmax", "compute it from the inputs alone")
    for value in stale:
        if any(value.step.number < step.number <= end.number for step in value.memory.changes):
            raise Refusal("a statistic of the scores is changed in place", "use the out-of-place operator", value)
    steps = {value.step for value in (*region, *stale)}
    if any(step.node.graph is not end.node.graph for step in steps):
        raise Refusal("it crosses the boundary of a subgraph", "checkpoint the whole attention, not a part")
    if any(step.needs_grad for step in steps):
        raise refusal.needs_gradients()
