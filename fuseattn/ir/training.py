"""Divides a site that trains into a softmax for the kernels, and arithmetic on its rows for torch's autograd."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import replace

from .analysis.masks import without_mask
from .analysis.scores import split_scale
from .analysis.shifts import needs_true_max
from .build import apply, substitute, where
from .dtypes import DType
from .expr import FALSE, ROW_MAX, ROW_SUM, WEIGHTED, Expr, const, index, load
from .recursion import recursive
from .spec import Spec

_EMPTY = apply("eq", ROW_SUM, 0.0)
_MEAN = where(_EMPTY, 0.0, apply("mul", WEIGHTED, apply("div", 1.0, ROW_SUM)))
_STATISTICS = (ROW_MAX, ROW_SUM)
_TIE = 2.0**-20  # two kernels may round one score differently


@functools.lru_cache(maxsize=1024)
def core(spec: Spec) -> Spec:
    """What the kernels compute and differentiate: a softmax, times a number for each row that takes no gradient.

    Its row outputs are a point near the row's maximum, which counts as a constant, and the weights' sum from there.
    With no softmax, it is the weighted sum alone.
    """
    if not spec.has_softmax:
        return replace(spec, output=WEIGHTED, row_outputs=_STATISTICS)
    if output_factor(spec) is None:
        return replace(spec, row_outputs=_STATISTICS, any_shift=not needs_true_max(spec))
    return replace(spec, output=_MEAN, row_outputs=_STATISTICS)


@functools.lru_cache(maxsize=1024)
def output_factor(spec: Spec) -> Expr | None:
    """What the core's result is yet to be multiplied by, as for a sink. None where it is the site's result."""
    if not spec.has_softmax:
        return None if spec.output is WEIGHTED else substitute(spec.output, {WEIGHTED: const(1.0)})
    powers = _powers(spec.output, may_zero=not spec.row_outputs).copy()
    is_mean = (powers.pop(WEIGHTED, 0), powers.pop(ROW_SUM, 0)) == (1, -1)
    if is_mean and all(not power or (factor.is_const and factor.number > 0) for factor, power in powers.items()):
        return None
    return substitute(spec.output, {WEIGHTED: ROW_SUM})


@recursive
def _powers(product: Expr, may_zero: bool) -> Counter[Expr]:
    """The kernels leave out a zeroed row altogether, which is wrong if its statistics take gradients."""
    if product.op == "where" and const(0.0) in product.args[1:] and (may_zero or product.args[0] is _EMPTY):
        return _powers(product.args[1 if product.args[2] is const(0.0) else 2], may_zero)
    if product.op not in ("mul", "div"):
        return Counter([product])
    powers = _powers(product.args[0], may_zero).copy()
    (powers.update if product.op == "mul" else powers.subtract)(
        _powers(product.args[1], may_zero and product.op == "mul")
    )
    return powers


def row_factor(core_spec: Spec) -> Expr:
    """What turns a row's exponentials into the weights of its values."""
    return substitute(core_spec.output, {WEIGHTED: const(1.0)})


@functools.lru_cache(maxsize=1024)
def is_plain_mean(spec: Spec) -> bool:
    """Whether the result is the softmax's mean of the values and no more, in every row that has a visible key."""
    given_a_key = substitute(spec.output, dict.fromkeys((_EMPTY, apply("eq", ROW_MAX, -math.inf)), FALSE))
    return given_a_key in (apply("div", WEIGHTED, ROW_SUM), _MEAN.args[2])


def is_core(spec: Spec) -> bool:
    return spec.row_outputs == _STATISTICS


def needs_row_origin(spec: Spec) -> bool:
    """Whether a mask or a bias may make a score so large that one number cannot hold both a row's maximum and sum."""
    return spec.has_softmax and None in (split_scale(spec.score), split_scale(without_mask(spec.score)))


@functools.lru_cache(maxsize=1024)
def over_ties(spec: Spec, slot: int) -> Spec:
    """A core over the keys that reach their row's maximum, which is in that slot.

    The maximum has the gradient of their log-sum-exp.
    """
    peak = load(slot, DType.FLOAT32, map(index, ("batch", "head", "group", "query")))
    least = apply("sub", peak, apply("mul", apply("maximum", apply("abs", peak), 1.0), _TIE))
    score = where(apply("lt", spec.score, least), -math.inf, spec.score)
    return replace(spec, score=score, output=_MEAN, row_outputs=_STATISTICS, dropout_mask=None, residual=False)
