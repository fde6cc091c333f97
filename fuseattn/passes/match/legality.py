"""Whether a matched region can be replaced: nothing else may need what the kernel never stores."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.derivatives import takes_gradients
from ...ir.expr import Expr
from ..index.strided import View
from ..trace import refusal
from ..trace.dropout import mask_is_read
from ..trace.refusal import Refusal
from ..trace.values import Step, Value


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


def check_plain_step(step: Step) -> None:
    """The operators have neither a forward-mode derivative nor a batching rule."""
    if step.has_tangents:
        hint = "differentiate in reverse mode, or run an attention that needs no tangent outside the dual level"
        raise Refusal("it runs under forward-mode differentiation", hint)
    if step.transformed:
        raise Refusal("it runs under vmap or another transform of torch.func", "give the tensors a batch axis instead")
