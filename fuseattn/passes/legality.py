"""Whether a matched region can be replaced: nothing else may need what the kernel never stores."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import networkx as nx

from ..ir.derivatives import takes_gradients
from ..ir.expr import Expr
from . import dropout, normalisers, refusal
from .contractions import Candidate
from .index import ZERO, Index
from .lift import Lifter
from .operands import View, view_of
from .pointwise import Unsupported, is_pointwise
from .refusal import Refusal
from .sizes import product
from .trace import Step, Trace, Value
from .views import replaced

_COPIES = ("clone", "alias", "detach")


def statistics_read_outside(
    lifter: Lifter, region: set[Value], candidate: Candidate, scores: Collection[Expr], shared: Collection[Value]
) -> dict[View, Expr]:
    """The reductions of the row that other code reads, such as a log-sum-exp. Any other use of the scores is refused.

    Elementwise operators on the way to such a reduction join `region`. Uses by the `shared` values are left to their
    own sites.
    """
    indices: dict[Value, Index] = {}
    for (value, index), lifted in lifter.lifted.items():
        if value in region and ("key" in lifted.reads or value not in indices):
            indices[value] = index
    statistics: dict[View, Expr] = {}
    pending = sorted(region - {candidate.second.result}, key=lambda value: value.position)
    for value in pending:  # which grows
        outside = [user for user in value.live_users() if user not in region and user not in shared]
        if value.replaced or not (outside or value.escapes):
            continue
        what = "weights" if value.position >= candidate.normalisers[0].position else "scores"
        view = view_of(lifter.indexer, value, indices[value]) if value in indices else None
        if view and _covers(lifter, view) and (expr := _statistic(lifter, value, indices[value], scores, what)):
            statistics[view] = expr
            continue
        if value.escapes or view is None or not _covers(lifter, view):
            raise refusal.weights_escape(value if value.escapes else outside[0], what, value.escapes)
        for user in outside:
            indices[user] = _index_of_user(user, value, indices[value], what)
            region.add(user)
            lifter.interior.add(user)
            pending.append(user)
    return statistics


def check_shared_parts(region: Collection[Value], shared: Collection[Value], of_frozen: dict[View, Expr]) -> None:
    """`of_frozen` holds the statistics of a site whose weights take no gradient."""
    for value in region:
        if value.draws and value in shared:
            raise Refusal("two matmuls read the weights of one dropout", "concatenate the values", value)
        if value.draws and dropout.mask_is_read(value):
            raise Refusal("the mask of its dropout is read elsewhere", "use F.dropout", value)
    for view, expr in of_frozen.items():
        if takes_gradients(expr):
            raise refusal.mixed_grad_modes(view.value)


def _statistic(lifter: Lifter, value: Value, index: Index, scores: Collection[Expr], what: str) -> Expr | None:
    """The value's expression if it is one float a row. That must follow from the statistics of one of the scores."""
    try:
        expr = lifter.lift(value, index)
        if "key" in expr.reads or not expr.dtype.is_float:
            return None
        read = normalisers.scores_in(expr)
    except Refusal:
        read = set()
    if len(read) != 1 or not read.issubset(scores):
        raise refusal.weights_escape(value, what, returned=False)
    return expr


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
    return lifter.indexer.sizes.equal(product(variable.size for variable in view.variables), product(view.value.shape))


def dependents(trace: Trace, replaced_values: Iterable[Value], region: Collection[Value], end: Step) -> set[Value]:
    """What is computed from the replaced values up to the end of the site, and so must be computed again after it."""

    def precedes_the_end(value: Value, user: Value) -> bool:
        # A subgraph's results belong to the step that called it, which began earlier.
        return value.step.number <= user.step.number <= end.number and user not in region

    early = nx.subgraph_view(trace.dataflow, filter_edge=precedes_the_end)
    depth = len(trace.values)  # or networkx counts the view's nodes, once for each site
    return {found for value in replaced_values for found in nx.dfs_preorder_nodes(early, value, depth)}


def check_replaceable(
    stale: Collection[Value], inputs: Iterable[Value], region: Collection[Value], end: Step, trains: bool
) -> None:
    """The region must be convex: no path may leave it and come back as an input."""
    if any(value in stale for value in inputs):
        raise Refusal("an operand of the second matmul depends on the softmax", "compute it from the inputs alone")
    for value in stale:
        overwrites_another = (
            value in value.memory.writes and value.memory.values[0] not in stale and value not in region
        )
        if overwrites_another or any(value.step.number < step.number <= end.number for step in value.memory.changes):
            raise Refusal("its result or a statistic of its scores is written in place", "use a new tensor", value)
    steps = {value.step for value in (*region, *stale)}
    if any(step.node.graph is not end.node.graph for step in steps):
        raise Refusal("it crosses the boundary of a subgraph", "checkpoint the whole attention, not a part")
    if end.transformed:
        raise Refusal("it runs under vmap or another transform of torch.func", "give the tensors a batch axis instead")
    for value in stale:
        if value.fake.requires_grad and not trains:
            raise refusal.mixed_grad_modes(value)
        if value.hides_gradients:
            raise refusal.unsupported(value)
