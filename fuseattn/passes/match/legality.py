"""Whether a matched region can be replaced: nothing else may need what the kernel never stores."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.analysis.shifts import differentiates_max
from ...ir.derivatives import takes_gradients
from ...ir.expr import Expr, walk
from ...ir.table import STOP_GRADIENT
from ..index.strided import View
from ..trace import refusal
from ..trace.dropout import mask_is_read
from ..trace.duals import is_differentiated
from ..trace.refusal import Refusal
from ..trace.values import Step, Trace, Value
from .result import Match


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


def check_plain_step(step: Step, trace: Trace) -> None:
    """The operators have no batching rule, and their tangents no derivative."""
    if step.has_tangents and trace.tangents is None:
        raise no_tangents("it runs under forward-mode differentiation that is nested, or was begun outside its graph")
    if step.has_tangents and is_differentiated(trace.tangents or []):
        hint = f"if no gradient should flow through the tangent, detach it; otherwise {refusal.RUNS_AS_WRITTEN}"
        raise Refusal("its forward-mode derivative needs a gradient", hint)
    if step.transformed:
        raise Refusal("it runs under vmap or another transform of torch.func", "give the tensors a batch axis instead")


def no_tangents(reason: str) -> Refusal:
    return Refusal(reason, "differentiate in reverse mode, or run an attention that needs no tangent outside the level")


def passes_tangents(match: Match, trace: Trace) -> bool:
    """Whether the operator's forward-mode derivative is the program's. Unlike a detach, `no_grad` lets tangents by."""
    end = match.result.value.step
    passed = (*match.region, *match.bypassed)
    if any(_stops_a_tangent(x) or x.hides_gradients or x.grad_enabled != end.grad_enabled for x in passed):
        return False
    if trace.detaches_in_place or any(x.op == STOP_GRADIENT for one in match.attentions for x in walk(*one.spec.roots)):
        return False
    return not any(x.readouts or x.sharding.mesh or differentiates_max(x.spec) for x in match.attentions)


def _stops_a_tangent(value: Value) -> bool:
    """torch also detaches what a factory such as `arange` makes."""
    if value.name != "detach" or not value.dtype.is_floating_point:
        return False
    return value.inputs[0].op is None or bool(value.inputs[0].inputs)
