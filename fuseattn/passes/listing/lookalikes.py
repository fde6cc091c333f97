"""Tells attention from a router, a classifier or an MLP. `docs/fusion.md` states the same rules."""

from __future__ import annotations

from ...ir.analysis.masks import find_mask
from ..index.builder import can_follow
from ..match.contractions import as_contraction, is_parameter, nearby
from ..match.result import Attention
from ..trace.values import Value
from .outline import CONVOLUTIONS, DISTANCES, Origin, Outline, factors_of, is_opaque
from .whole_calls import is_attention_kernel

_LAYERS = ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "_scaled_mm", "_scaled_mm_v2", "_int_mm", *DISTANCES)


def is_lookalike(outline: Outline, softmax: Value) -> bool:
    """Whether it chooses among a fixed set, such as experts or classes, and no two rows mix the same vectors."""
    if not _has_logits(outline, softmax):
        return False
    use = outline.use_of(softmax)
    if use is None or use.features == 1 or use.product.name in CONVOLUTIONS:
        return True
    if use.rows > 1:
        return False
    # One token's experts differ from one query's values only in that this graph computes them.
    return outline.count(softmax) > use.length or outline.is_computed(use.values)


def is_feed_forward(outline: Outline, attention: Attention) -> bool:
    """Whether weights with no softmax are an MLP's hidden layer, or the middle of a chain of narrow matmuls.

    Of an MLP's two stored matrices, one has adjacent features and the other adjacent hidden units.
    """
    _, k, v = (operand.view for operand in attention.operands)
    axes, example = attention.axes, attention.indexer.sizes.example
    if is_parameter(k.value) or is_parameter(v.value):
        return True
    if example(axes.size("key")) <= max(example(axes.size("summed")), example(axes.size("feature"))):
        return True
    if (
        "key" in find_mask(attention.spec.score).keep.reads
        or outline.is_computed(k.value)
        or outline.is_computed(v.value)
    ):
        return False
    return len({view.strides.get(axes.key[-1]) == 1 for view in (k, v)}) > 1


def _has_logits(outline: Outline, softmax: Value) -> bool:
    origins = outline.origins(softmax)
    computed = [origin for origin in origins if origin.value.name != "input"]
    return bool(origins) and all(_gives_logits(outline, origin) for origin in computed or origins)


def is_layer(outline: Outline, origin: Origin) -> bool:
    """Whether the softmax runs over the output features of a linear layer or a convolution."""
    value = origin.value
    if value.name in CONVOLUTIONS:
        return origin.axis == 1 and not outline.is_computed(value.args[1])
    if value.op is None or value.name not in _LAYERS or origin.axis != len(value.shape) - 1:
        return False
    weight = factors_of(value)[1]
    return outline.is_one_matrix(weight) and not outline.is_computed(weight)


def _gives_logits(outline: Outline, origin: Origin) -> bool:
    value = origin.value
    if is_layer(outline, origin) or _is_row_statistic(value):
        return True
    # Where the layer is not in this graph, go by the rank: attention scores have a batch or head axis too.
    return (value.name == "input" or is_opaque(value)) and len(value.shape) <= 2


def _is_row_statistic(value: Value) -> bool:
    """The log-sum-exps of several attentions, whose softmax merges their results."""
    earlier = nearby([value], lambda x: x.inputs if can_follow(x) and not x.replaced else (), steps=4)
    given_by_sites = (x for x in earlier if x.replaced and not as_contraction(x))
    return any(given_by_sites) or any(x.name == "logsumexp" or is_attention_kernel(x) for x in earlier)
