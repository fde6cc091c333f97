"""Why a site is left as it is. Raising `Refusal` is the one way for any stage to decline a site.

A reason names the cause. A hint never changes what the model computes, unless it says so with an "if": most models are
pretrained. Where no such hint exists there is none, and the report says what runs instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...ir.spec import MAX_NODES
from ...torch_private.dynamo import is_split_for_ddp
from .values import BOUNDARY, Value

RUNS_AS_WRITTEN = "it runs as written, with its scores in memory"
RUNS_IN_TORCH = "torch's own attention runs instead"
_FIND_THE_BREAK = "if a graph break splits the attention, find it with TORCH_LOGS=graph_breaks"
_AVOID_THE_SPLIT = "DDP splits graphs: try another bucket_cap_mb, or torch._dynamo.config.optimize_ddp=False"
_SELECTIONS = ("index", "index_select", "gather")


class Refusal(Exception):
    """The report gives the source line of the `culprit`. With `warn`, the user also gets a `FallbackWarning`."""

    def __init__(self, reason: str, hint: str | None = None, culprit: Value | None = None, warn: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.culprit, self.warn = reason, hint, culprit, warn


class NoGain(Refusal):
    """Of a site that matched, and so is attention whatever it looks like."""

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(f"fusing would not gain: {reason}", hint)


def mixed_grad_modes(value: Value) -> Refusal:
    reason = "gradients are off for its result, but a statistic of its scores needs them"
    return Refusal(reason, "compute the whole attention with gradients on, and detach its result", value)


def weights_escape(value: Value, what: str, returned: bool) -> Refusal:
    reason = f"the {what} are returned" if returned else f"the {what} are also used by {value.name}"
    how = ", as with need_weights=False or output_attentions=False" if what == "weights" else ""
    how += ", or remove the graph break that keeps them" if returned else ""
    return Refusal(reason, f"if nothing needs that, drop it{how}; otherwise {RUNS_AS_WRITTEN}", value)


def another_axis(value: Value) -> Refusal:
    if "softmax" not in value.name and value.name != "sum":
        return Refusal(f"{value.name} reduces the scores over another axis than the keys", None, value)
    reason = "the softmax runs over another axis than the one that the second matmul sums over"
    return Refusal(reason, f"if it should run over the keys, correct its dim; otherwise {RUNS_AS_WRITTEN}", value)


def unsupported_dtype(value: Value) -> Refusal:
    hint = f"if float32 is precise enough, cast to that; otherwise {RUNS_AS_WRITTEN}"
    return Refusal(f"it computes in {value.dtype}", hint if value.dtype == torch.float64 else None, value)


def unsupported(value: Value) -> Refusal:
    if value.dtype == torch.float64 or value.dtype.is_complex:
        return unsupported_dtype(value)
    if value.hides_gradients or value.name in ("autograd_function_apply", "register_hook"):
        hint = f"it fuses under torch.no_grad(), or without the hook or autograd.Function; otherwise {RUNS_AS_WRITTEN}"
        return Refusal("an operator between its matmuls has a custom gradient", hint, value)
    if value.name == BOUNDARY:
        return crosses_subgraph(value)
    if value.name == "partial write":
        hint = "use masked_fill or torch.where on the whole tensor"
        return Refusal("a part of the scores is written in place", hint, value)
    if value.name in ("max", "amax") and set(value.shape) <= {1}:
        hint = "if it only keeps exp from overflowing, subtract each row's own: amax(-1, keepdim=True)"
        return Refusal("it takes the maximum of all the scores, not of each row", hint, value)
    is_elementwise = value.op is not None and torch.Tag.pointwise in value.op.tags
    hint = f"if simpler elementwise operators can spell it, use those; otherwise {RUNS_AS_WRITTEN}"
    return Refusal(f"{value.name} is not supported between the matmuls", hint if is_elementwise else None, value)


def weights_changed() -> Refusal:
    return Refusal("the weights are changed key by key after the softmax")


def other_columns(softmax: Value) -> Refusal:
    hint = f"if it joins the scores of several keys, join the keys and the values instead; otherwise {RUNS_AS_WRITTEN}"
    return Refusal("the softmax covers other keys than the second matmul sums over", hint, softmax)


def weights_mixed(layer: Value, convolves: bool) -> Refusal:
    how = "by a convolution" if convolves else "across heads by a linear layer"
    return Refusal(f"the weights are mixed {how} after the softmax", None, layer)


def weights_pass_through(value: Value) -> Refusal:
    if value.name == BOUNDARY:
        return crosses_subgraph(value)
    if value.name in ("mean", "sum"):
        hint = f"multiply each head's weights by the values, and take the {value.name} of the results"
        return Refusal(f"the weights are reduced by {value.name} before the second matmul", hint, value)
    if value.name in _SELECTIONS:
        hint = f"if it picks whole rows, pick those queries before the first matmul; otherwise {RUNS_AS_WRITTEN}"
        return Refusal("the weights are gathered before the second matmul", hint, value)
    return Refusal(f"the weights pass through {value.name} before the second matmul", None, value)


def weights_leave_the_graph() -> Refusal:
    hint = _AVOID_THE_SPLIT if is_split_for_ddp() else _FIND_THE_BREAK
    return Refusal("the graph ends between the softmax and any matmul of its weights", hint)


def crosses_subgraph(boundary: Value | None = None) -> Refusal:
    return Refusal("it crosses the boundary of a subgraph", "checkpoint the whole attention, not a part", boundary)


def irregular_layout(value: Value | None = None) -> Refusal:
    reason = "the scores are rearranged between the matmuls in a way that no view expresses"
    hint = f"if that only picks, reorders or joins queries or keys, do it to them instead; otherwise {RUNS_AS_WRITTEN}"
    return Refusal(reason, hint, value)


def scores_from_elsewhere() -> Refusal:
    hint = _AVOID_THE_SPLIT if is_split_for_ddp() else f"{_FIND_THE_BREAK}; otherwise {RUNS_AS_WRITTEN}"
    return Refusal("the scores do not come from a matmul in this graph", hint)


def scores_from(value: Value, what: str, hint: str | None = None) -> Refusal:
    return Refusal(f"the scores come from {what}, not from a matmul of queries and keys", hint, value)


def scores_from_distances(value: Value) -> Refusal:
    hint = "write the squared distances as the squared norms of q and k, less 2 * q @ k.mT"
    return scores_from(value, "cdist", hint if value.named.get("p", 2) == 2 else None)


def scores_from_a_reduction(value: Value) -> Refusal:
    hint = f"if they are dot products, cosines or distances, write them with q @ k.mT; otherwise {RUNS_AS_WRITTEN}"
    return scores_from(value, "a norm over features" if "norm" in value.name else "a sum over features", hint)


def matmul_with_a_bias(value: Value, role: str) -> Refusal:
    name = f"{value.name}_" if value in value.memory.writes else value.name
    name = "a linear layer with a bias" if name == "addmm" else name
    return Refusal(f"the {role} {name}", "write the matmul and the addition apart, as a @ b + bias", value)


def softmax_spelling(exponential: Value) -> Refusal:
    if exponential.name == "pow":
        hint = "write it as softmax(scores * math.log(base)), which gives the same weights"
        return Refusal("its softmax is made of pow", hint)
    return Refusal("its softmax is written out in a way that is not recognised", "write it with torch.softmax")


def second_matmul_spelling(product: Value) -> Refusal:
    reason = f"its second matmul is written with {product.name}, in a way that is not recognised"
    return Refusal(reason, "write it as weights @ values", product)


def head_too_large(size: int, limit: int) -> Refusal:
    return Refusal(f"its head size of {size} is above {limit}")


def values_too_wide(size: int, limit: int) -> Refusal:
    hint = f"multiply the weights by slices of the values, each at most {limit} wide, and concatenate the results"
    return Refusal(f"its values' head size of {size} is above {limit}", hint)


def too_large() -> Refusal:
    reason = f"its expression is past the limit of {MAX_NODES} operations"
    hint = f"if a mask or bias takes them, pass it in from outside the compiled function; otherwise {RUNS_AS_WRITTEN}"
    return Refusal(reason, hint, warn=True)


@contextlib.contextmanager
def on_stack_overflow() -> Iterator[None]:
    """Refuses a site whose expression is too deep to follow."""
    try:
        yield
    except RecursionError:
        raise too_large() from None
