"""Why a site is left as it is."""

from __future__ import annotations

import torch

from ..ir.spec import MAX_NODES
from .torch_private import is_split_for_ddp
from .trace import Value


class Refusal(Exception):
    def __init__(self, reason: str, hint: str | None = None, culprit: Value | None = None, warn: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.culprit, self.warn = reason, hint, culprit, warn


class NotAttention(Exception):
    """A look-alike, such as a router's softmax, that the report does not list."""


def mixed_grad_modes(value: Value) -> Refusal:
    reason = "gradients are off for its result, but a statistic of its scores needs them"
    return Refusal(reason, "compute the whole attention in one gradient mode", value)


def weights_escape(value: Value, what: str, returned: bool) -> Refusal:
    reason = f"the {what} are returned" if returned else f"the {what} are also used by {value.name}"
    hint = f"drop that use of the {what}, for example with need_weights=False or output_attentions=False"
    return Refusal(reason, hint, value)


def another_axis(value: Value | None = None) -> Refusal:
    reason = "the softmax runs over another axis than the one that the second matmul sums over"
    return Refusal(reason, "attention normalises over the keys: check the softmax's dim", value)


def unsupported_dtype(value: Value) -> Refusal:
    return Refusal(f"it computes in {value.dtype}", "use float16, bfloat16 or float32", value)


def unsupported(value: Value) -> Refusal:
    if value.dtype == torch.float64 or value.dtype.is_complex:
        return unsupported_dtype(value)
    if value.hides_gradients or value.name in ("autograd_function_apply", "register_hook"):
        hint = "remove the hook or the autograd.Function from between the matmuls"
        return Refusal("a step between its matmuls has a gradient of its own", hint, value)
    if value.name == "partial write":
        hint = "use masked_fill or torch.where on the whole tensor"
        return Refusal("a part of the scores is written in place", hint, value)
    hint = "between the matmuls, use only elementwise operators and one softmax"
    return Refusal(f"{value.name} is outside the expression language", hint, value)


def weights_changed() -> Refusal:
    return Refusal("the weights are changed key by key after the softmax", "apply masks and biases before the softmax")


def irregular_layout() -> Refusal:
    reason = "the scores are rearranged between the matmuls in a way that no view expresses"
    return Refusal(reason, "slice or gather the queries and keys, not the scores")


def scores_from_elsewhere() -> Refusal:
    reason = "the scores do not come from a matmul in this graph"
    if is_split_for_ddp():
        return Refusal(
            reason, "DDP splits graphs: try another bucket_cap_mb, or torch._dynamo.config.optimize_ddp=False"
        )
    return Refusal(reason, "if a graph break splits the attention, find it with TORCH_LOGS=graph_breaks")


def head_too_large(size: int, limit: int) -> Refusal:
    return Refusal(f"its head size of {size} is above {limit}", "split the features over more heads")


def too_large() -> Refusal:
    reason = f"its expression is past the limit of {MAX_NODES} operations"
    return Refusal(reason, "compute the mask or bias outside the compiled function and pass it in", warn=True)
