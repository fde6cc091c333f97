"""Finds the attention that the matcher did not, and gives the cause where the matcher knows only a symptom."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ...torch_private.dynamo import ends_in_graph_break, is_split_for_ddp
from ..match.contractions import as_contraction
from ..trace import refusal
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes
from ..trace.values import Step, Trace, Value
from . import jagged, whole_calls
from .lookalikes import is_layer, is_lookalike
from .outline import ADDED_MATMULS, CONVOLUTIONS, DISTANCES, Origin, Outline, Use, is_opaque, softmax_axis

_MAY_NORMALISE = re.compile(r"softmax|softmin|\bexp_?\b|exp2|attention|varlen_attn|encoder_layer", re.IGNORECASE)
_MATMUL = re.compile(r"matmul|einsum|\b(b?mm|baddbmm)\b")


@dataclass(frozen=True)
class Unfused:
    node: fx.Node  # of the softmax, or of the whole call
    refusal: Refusal
    end: Step  # which gives its place among the sites
    operators: tuple[Value, ...] = ()


def may_hold_attention(module: fx.GraphModule) -> bool:
    """A quick look at the names of the operators, to spare most other graphs the probe."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
    if sum(bool(_MATMUL.search(str(node.target))) for node in calls) > 1:
        return True
    return any(node.op == "call_module" or _MAY_NORMALISE.search(str(node.target)) or _is_power(node) for node in calls)


def _is_power(node: fx.Node) -> bool:
    """Of a number, as in `2**scores`."""
    name = str(node.target)
    return "__rpow__" in name or ("pow" in name and any(isinstance(base, (int, float)) for base in node.args[:1]))


def unmatched(trace: Trace, outline: Outline, settled: Collection[Value], graph_breaks: bool) -> Iterator[Unfused]:
    """`settled` holds the softmaxes and second matmuls that the matcher has judged, and all that it has fused."""
    softmaxes = [value for value in trace.values if value.live and softmax_axis(value) is not None]
    for softmax in (value for value in softmaxes if value not in settled):
        use = outline.use_of(softmax)
        if use and use.product not in settled and not is_lookalike(outline, softmax):
            cause = structural_cause(outline, softmax) or _other_cause(outline, softmax, use)
            yield Unfused(softmax.step.node, cause, use.product.step, (softmax, use.product))
        elif not use and graph_breaks and outline.escapes(softmax) and _has_dot_products(outline, softmax):
            yield Unfused(softmax.step.node, refusal.weights_leave_the_graph(), softmax.step, (softmax,))
    graphs = dict.fromkeys(node.graph for node in trace.steps)
    nested = [trace.steps[node] for graph in graphs for node in jagged.attentions(graph)]
    yield from (Unfused(step.node, jagged.refusal(), step) for step in nested)
    listed = {*nested, *(softmax.step for softmax in softmaxes)}  # a decomposed kernel is listed by its softmax
    kernels = {value.step: value for value in trace.values if value.live and whole_calls.is_attention_kernel(value)}
    for step, kernel in kernels.items():
        if step not in listed:
            yield Unfused(step.node, whole_calls.kernel_refusal(kernel), step)


def in_bodies(trace: Trace, inputs: Sequence[Any]) -> Iterator[Unfused]:
    """The sites in the graphs that operators such as `torch.cond` run. Nothing is spliced there."""
    for node, call in trace.steps.items():
        for body in filter(may_hold_attention, whole_calls.bodies(node)):
            inner = whole_calls.probe_body(body, call, inputs)
            found = (*unmatched(inner, Outline(inner, Sizes(inner.shape_env)), (), False), *in_bodies(inner, inputs))
            for unfused in sorted(found, key=lambda unfused: unfused.end.number):
                yield Unfused(unfused.node, whole_calls.body_refusal(node), call)


def may_continue(module: fx.GraphModule) -> bool:
    """Whether another graph may read this one's results."""
    return ends_in_graph_break(module) or is_split_for_ddp()


def structural_cause(outline: Outline, softmax: Value) -> Refusal | None:
    """Why it is not a softmax between a matmul over features and one over keys. None if it is one."""
    use, origins = outline.use_of(softmax), outline.origins(softmax)
    if use and _mixes_weights(outline, softmax, use):
        return refusal.weights_mixed(use.product, use.product.name in CONVOLUTIONS)
    if not origins or any(as_contraction(origin.value) for origin in origins):
        return None
    computed = [origin for origin in origins if origin.value.name != "input"]
    return _of_origin(outline, computed[0]) if computed else refusal.scores_from_elsewhere()


def _has_dot_products(outline: Outline, softmax: Value) -> bool:
    return any(as_contraction(x.value) and not is_layer(outline, x) for x in outline.origins(softmax))


def _mixes_weights(outline: Outline, softmax: Value, use: Use) -> bool:
    """Whether the product is a layer that leaves the keys for a later matmul to sum over, as in talking heads."""
    if use.product.name in CONVOLUTIONS:
        return True
    axis, later = softmax_axis(softmax), outline.use_of(use.product)
    if axis is None or later is None or outline.is_computed(use.values) or not outline.is_one_matrix(use.values):
        return False
    keys = outline.shape(softmax)[axis]
    return later.length == keys and (use.length != keys or not outline.is_one_matrix(later.values))


def _of_origin(outline: Outline, origin: Origin) -> Refusal:
    value = origin.value
    if value.name in CONVOLUTIONS:
        return refusal.scores_from(value, "a convolution")
    if value.name in DISTANCES:
        return refusal.scores_from_distances(value)
    if value.name == "addmm" and origin.axis == 0:
        return refusal.scores_from(value, "a linear layer that runs once for each key")
    if value.name in ADDED_MATMULS:
        return refusal.matmul_with_a_bias(value, "scores come from")
    if value.name in ("sum", "mean", "linalg_vector_norm"):
        return refusal.scores_from_a_reduction(value)
    return refusal.scores_from(value, value.name)


def _other_cause(outline: Outline, softmax: Value, use: Use) -> Refusal:
    if not outline.origins(softmax):
        return refusal.scores_from_elsewhere()
    if use.obstacle:
        return refusal.weights_pass_through(use.obstacle)
    if is_opaque(use.product):
        return Refusal(
            f"the weights are passed to {use.product.name}, which is opaque to the compiler", None, use.product
        )
    if use.product.name in ADDED_MATMULS:
        return refusal.matmul_with_a_bias(use.product, "weights go into")
    if softmax.name not in ("_softmax", "_safe_softmax"):
        return refusal.softmax_spelling(softmax)
    return refusal.second_matmul_spelling(use.product)
