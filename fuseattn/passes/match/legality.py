"""Whether a matched region can be replaced: nothing else may need what the kernel never stores."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ...ir.derivatives import takes_gradients
from ...ir.expr import Expr
from ...ir.weights import has_softmax
from ..index.builder import ExprBuilder
from ..index.maps import ZERO, Index
from ..index.pointwise import is_pointwise
from ..index.reductions import is_reduction, reduced_axis
from ..index.strided import View, view_of
from ..index.views import replaced
from ..trace import refusal
from ..trace.dropout import mask_is_read
from ..trace.refusal import Refusal
from ..trace.sizes import product
from ..trace.values import Step, Value
from .contractions import Candidate
from .plain_weights import as_exponentials
from .weights import scores_in

_COPIES = ("clone", "alias", "detach")


class ExtendedRegion(NamedTuple):
    region: set[Value]
    statistics: dict[View, Expr]  # the reductions of the row that other code reads, such as a log-sum-exp


def extend_to_statistics(
    builder: ExprBuilder, region: set[Value], candidate: Candidate, scores: Collection[Expr], shared: Collection[Value]
) -> ExtendedRegion:
    """Follows each outside use of the scores to a statistic of the row, and refuses any that leads to none.

    The elementwise operators on the way join the builder's interior and the region that is returned. Uses by the
    `shared` values are left to their own sites.
    """
    region = set(region)
    indices: dict[Value, Index] = {}
    for (value, index), built in builder.built.items():
        if value in region and ("key" in built.reads or value not in indices):
            indices[value] = index
    statistics: dict[View, Expr] = {}
    pending = sorted(region - {candidate.second.result}, key=lambda value: value.position)
    for value in pending:  # the loop appends to it
        outside = [user for user in value.live_users() if user not in region and user not in shared]
        if value.replaced or not (outside or value.escapes):
            continue
        what = "weights" if value.position >= candidate.normalisers[0].position else "scores"
        view = view_of(builder.indexer, value, indices[value]) if value in indices else None
        if view and _covers(builder, view) and (expr := _build_statistic(builder, value, indices[value], scores, what)):
            statistics[view] = expr
            continue
        if value.escapes or view is None or not _covers(builder, view):
            raise refusal.weights_escape(value if value.escapes else outside[0], what, value.escapes)
        for user in outside:
            indices[user] = _index_of_user(user, value, indices[value], what)
            region.add(user)
            builder.interior.add(user)
            pending.append(user)
    return ExtendedRegion(region, statistics)


def check_shared_parts(
    region: Collection[Value], shared: Collection[Value], detached_statistics: dict[View, Expr]
) -> None:
    """`shared` values belong to other sites too. `detached_statistics` are of weights that take no gradient."""
    for value in region:
        if value.draws and value in shared:
            raise Refusal("two matmuls read the weights of one dropout", "concatenate the values", value)
        if value.draws and mask_is_read(value):
            raise Refusal("the mask of its dropout is read elsewhere", None, value)
    for view, expr in detached_statistics.items():
        if takes_gradients(expr):
            raise refusal.mixed_grad_modes(view.value)


def _build_statistic(
    builder: ExprBuilder, value: Value, index: Index, scores: Collection[Expr], what: str
) -> Expr | None:
    """The value's expression if it is one float a row. That must follow from the statistics of one of the scores."""
    try:
        expr = builder.build(value, index)
        if "key" in expr.reads or not expr.dtype.is_float:
            return None
        if not all(map(has_softmax, scores)):
            expr = as_exponentials(expr)
        read = scores_in(expr)
    except Refusal:
        read = frozenset()
    if len(read) != 1 or not read.issubset(scores):
        raise refusal.weights_escape(value, what, returned=False)
    return expr


def _index_of_user(user: Value, value: Value, index: Index, what: str) -> Index:
    if is_reduction(user) and user.shape != value.shape:
        if (axis := reduced_axis(user)) is None:
            raise refusal.weights_escape(user, what, returned=False)
        if any(variable.is_key for variable in index[axis].variables):
            return replaced(index, axis, *([ZERO] if len(user.shape) == len(index) else []))
    elif user.shape == value.shape and (is_pointwise(user) or user.name in _COPIES):
        return index
    raise refusal.weights_escape(user, what, returned=user.is_view and user.escapes)


def _covers(builder: ExprBuilder, view: View) -> bool:
    """Whether the view holds every element of its value."""
    return builder.indexer.sizes.equal(product(variable.size for variable in view.variables), product(view.value.shape))


def check_plain_step(step: Step) -> None:
    """The operators have neither a forward-mode derivative nor a batching rule."""
    if step.has_tangents:
        hint = "differentiate in reverse mode, or run an attention that needs no tangent outside the dual level"
        raise Refusal("it runs under forward-mode differentiation", hint)
    if step.transformed:
        raise Refusal("it runs under vmap or another transform of torch.func", "give the tensors a batch axis instead")
