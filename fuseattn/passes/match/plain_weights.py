"""Writes weights that have no softmax as if they had one, so that `weights.py` serves for both. See `ir/weights.py`."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.analysis.rounding import SUMS
from ...ir.build import all_of, apply, negate, rebuild, rewrite, substitute, where
from ...ir.derivatives import stop_gradient_at_leaves
from ...ir.dtypes import Interval
from ...ir.expr import TRUE, Expr, const, find, node, walk
from ...ir.primitives import MatchOp
from ...ir.recursion import recursive
from ...ir.table import OPS, WEIGHT
from ..index.builder import loaded_values
from ..index.reductions import shifted_exp
from ..trace.dropout import DRAW

ORDINARY = (-(2.0**25), 2.0**25)  # the dot products and loaded numbers, beside which a mask of -1e9 still hides


@recursive
def as_exponentials(expr: Expr) -> Expr:
    """Each largest function `w` of the dot products alone becomes `shifted_exp(weight(w))`, whose shift is zero."""
    if "score" not in expr.reads:
        return expr
    if not expr.has_reduction:
        return shifted_exp(_score_of(expr)) if expr.dtype.is_float else expr
    args = tuple(map(as_exponentials, expr.args))
    return node(expr.op, expr.dtype, args) if isinstance(expr.op, MatchOp) else rebuild(expr, args)


def _score_of(weights: Expr) -> Expr:
    visible, weights = mask_of(stop_gradient_at_leaves(weights))
    return where(visible, apply(WEIGHT, weights), -math.inf)


class Masked(NamedTuple):
    visible: Expr
    weights: Expr  # given that


def mask_of(weights: Expr) -> Masked:
    """Each condition under which the weight is zero becomes a mask, so that tiles are skipped."""
    visible = TRUE
    for condition in dict.fromkeys(choice.args[0] for choice in reversed(find(weights, _may_be_mask))):
        for holds in (False, True):
            if _is_zero(substitute(weights, {condition: const(holds)})):
                visible = all_of(visible, negate(condition) if holds else condition)
                weights = substitute(weights, {condition: const(not holds)})
                break
    return Masked(visible, weights)


def _may_be_mask(choice: Expr) -> bool:
    """A dropout empties no tile."""
    if choice.op != "where" or not choice.dtype.is_float or choice.args[0].reads & SUMS:
        return False
    return all(value.name != DRAW for value in loaded_values(choice.args[0]))


def _is_zero(weights: Expr) -> bool:
    """For ordinary numbers. Bounds leave out NaN, so one sample must show that it is not zero times infinity."""
    bounds: dict[Expr, Interval] = {}
    for expr in walk(weights):
        if expr.op in OPS and expr.dtype.is_float:
            bounds[expr] = OPS[expr.op].interval(expr.dtype, [bounds[arg] for arg in expr.args])
        else:
            bounds[expr] = ORDINARY if expr.dtype.is_float and not expr.is_const else expr.bounds
    sample = rewrite(weights, lambda x: None if x.op in OPS or x.is_const else const(1, x.dtype))
    return bounds[weights] == (0, 0) and sample.is_const and sample.number == 0
