"""A softmax in any spelling, as algebra over the statistics that the kernel keeps for each row.

The weights must be a sum of terms `factor * shifted_exp(score)`, where the factor is the same for all keys of a row.
Each term is one call of the operator, and its factor becomes that call's output expression.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ...ir.build import all_of, apply, negate, rebuild, rewrite, substitute, where
from ...ir.expr import FALSE, ROW_MAX, ROW_SUM, TRUE, Expr, const, walk
from ...ir.primitives import MatchOp
from ...ir.recursion import recursive
from ..index.reductions import MATMULS, key_max, key_sum, shifted_exp
from ..trace import refusal
from ..trace.values import Value

_LOWEST = torch.finfo(torch.float32).min
_NEXT_LOWEST = _LOWEST * (1 - 2**-24)


class Term(NamedTuple):
    """`shifted_exp(score)`, times zero where the dropout mask is false."""

    score: Expr
    dropout_mask: Expr | None = None

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.score,) if self.dropout_mask is None else (self.score, self.dropout_mask)


class _Zeroed(NamedTuple):
    """`where(visible, weights, 0)`."""

    visible: Expr
    weights: Expr


Factors = dict[Term, Expr]


@recursive
def _split_exponent(exponent: Expr) -> tuple[Expr, Expr]:
    """`(score, key_max(exponent))`, where the exponent is the score plus a shift made of the row's reductions."""
    if not exponent.has_reduction:
        return exponent, key_max(exponent)
    keyed = [n for n, arg in enumerate(exponent.args) if "key" in arg.reads]
    if (exponent.op == "add" and len(keyed) == 1) or (exponent.op == "sub" and keyed == [0]):
        score, row_max = _split_exponent(exponent.args[keyed[0]])
        return score, apply(exponent.op, *(row_max if "key" in arg.reads else arg for arg in exponent.args))
    if exponent.op == "cast":
        return _split_exponent(exponent.args[0])
    hint = f"if that only subtracts the row's maximum, leave it to the softmax; otherwise {refusal.RUNS_AS_WRITTEN}"
    raise refusal.Refusal("the scores depend on a reduction of their own row", hint)


@recursive
def factors(weights: Expr, may_drop: bool = False) -> Factors:
    """The weights as a sum of `factor * shifted_exp(score)`: each term's factor, which still holds reductions.

    With `may_drop`, a term may also be multiplied by zeros and ones, which become its dropout mask.
    """
    inside = functools.partial(factors, may_drop=may_drop)
    args = weights.args
    keyed = [n for n, arg in enumerate(args) if "key" in arg.reads]
    if weights.op in ("exp", MatchOp.SHIFTED_EXP) and keyed:
        score, row_max = _split_exponent(args[0])
        if weights.op == "exp":
            return {Term(score): apply("exp", row_max)}
        # A shift changes nothing, unless it is itself infinite or NaN.
        return {Term(score): const(1.0) if score is args[0] else apply("exp", apply("sub", row_max, row_max))}
    if weights.op in ("add", "sub") and len(keyed) == 2:
        left, right = map(inside, args)
        return {term: apply(weights.op, left.get(term, 0.0), right.get(term, 0.0)) for term in left | right}
    if weights.op == "cast" and weights.dtype.is_float and keyed:
        return inside(args[0])
    if (weights.op == "mul" and len(keyed) == 1) or (weights.op == "div" and keyed == [0]):
        inner = inside(args[keyed[0]])
        return {term: apply(weights.op, *(f if "key" in a.reads else a for a in args)) for term, f in inner.items()}
    try:
        if not (zeroed := _as_zeroed(weights)):
            raise refusal.weights_changed()
        if "key" in zeroed.visible.reads:
            return _with_keys_zeroed(*zeroed)
        return {term: where(zeroed.visible, factor, 0.0) for term, factor in inside(zeroed.weights).items()}
    except refusal.Refusal:
        if may_drop and (dropped := _with_keys_dropped(weights)):
            return dropped
        raise


def _with_keys_dropped(weights: Expr) -> Factors | None:
    """`weights * mask` as dropout. Unlike a `where`, both leave a NaN row NaN."""
    for rest, mask in (weights.args, weights.args[::-1]) if weights.op == "mul" else ():
        if (
            (zeroed := _as_zeroed(mask))
            and zeroed.weights.is_const
            and not ("score" in mask.reads or mask.has_reduction)
        ):
            terms = {}
            for term, factor in factors(rest, may_drop=True).items():
                dropped = Term(term.score, all_of(term.dropout_mask or TRUE, zeroed.visible))
                terms[dropped] = apply("mul", factor, zeroed.weights)
            return terms
    return None


def _as_zeroed(weights: Expr) -> _Zeroed | None:
    args = weights.args
    if weights.op == "where" and args[1:].count(const(0.0)) == 1:
        return _Zeroed(negate(args[0]), args[2]) if args[1] is const(0.0) else _Zeroed(args[0], args[1])
    for rest, indicator in (args, args[::-1]) if weights.op == "mul" else ():
        if indicator.op == "where" and set(indicator.args[1:]) == {const(0.0), const(1.0)}:
            condition = indicator.args[0] if indicator.args[1].number else negate(indicator.args[0])
            # A row of -inf has NaN weights, and zero times NaN is NaN, so there a product differs from a `where`.
            hidden = {_given(term.score, condition, False) for term in factors(rest) if rest.has_reduction}
            if const(-math.inf) not in hidden:
                return _Zeroed(condition, rest)
    return None


def _given(expr: Expr, condition: Expr, holds: bool) -> Expr:
    return substitute(expr, {condition: TRUE if holds else FALSE, negate(condition): FALSE if holds else TRUE})


def _with_keys_zeroed(visible: Expr, weights: Expr) -> Factors:
    """`where(visible, weights, 0)` is still a softmax if it zeroes only NaN rows, or keys that are already masked."""
    inner = factors(weights)
    if len(inner) != 1:
        raise refusal.weights_changed()
    ((term, factor),) = inner.items()
    score = term.score
    if visible is apply("eq", weights, weights):  # nan_to_num
        total = apply("mul", _row_sum(score), factor)
        return {term: where(apply("eq", total, total), factor, 0.0)}
    if "score" in visible.reads:
        raise refusal.weights_changed()
    if weights is apply("exp", score):  # the row was never shifted, so the mask can move inside the exponential
        return factors(apply("exp", where(visible, score, -math.inf)))
    hidden, shown = _given(score, visible, False), _given(score, visible, True)
    if not hidden.is_const or not hidden.number <= torch.finfo(torch.float16).min:
        raise refusal.weights_changed()
    if _least_offset(shown) > hidden.number / 4:
        return {term: where(apply("le", key_max(score), hidden.number * 0.99), 0.0, factor)}
    if hidden.number > -math.inf or factor is not apply("div", 1.0, _row_sum(score)):
        raise refusal.weights_changed()
    # A row that this mask empties is zero, but one that another mask empties stays NaN. To tell them apart by the
    # maximum, the keys that only the other mask hides get the lowest finite score.
    marked = where(apply("eq", shown, -math.inf), _LOWEST, apply("maximum", shown, _NEXT_LOWEST))
    score = where(visible, marked, -math.inf)
    row_max = key_max(score)
    inverse = where(apply("eq", row_max, _LOWEST), math.nan, apply("div", 1.0, _row_sum(score)))
    return {Term(score): where(apply("eq", row_max, -math.inf), 0.0, inverse)}


def _row_sum(score: Expr) -> Expr:
    return key_sum(shifted_exp(score))


def _least_offset(score: Expr) -> float:
    """A lower bound on what is added to the dot products."""

    def without_products(expr: Expr) -> Expr | None:
        is_loaded_product = expr.op == "load" and expr.value_as(Value).name in MATMULS
        return const(0.0) if expr.op == MatchOp.PRODUCT or is_loaded_product else None

    return rewrite(score, without_products).bounds[0]


def scores_in(expr: Expr) -> set[Expr]:
    """The scores whose reductions an expression of the row reads."""
    found: set[Expr] = set()
    for reduction in walk(expr):
        if reduction.op == MatchOp.KEY_MAX:
            found.add(_split_exponent(reduction.args[0])[0])
        elif reduction.op == MatchOp.KEY_SUM:
            found |= {term.score for term in factors(reduction.args[0])}
    return found


def over_statistics(expr: Expr, score: Expr) -> Expr:
    """An expression of the row, with its reductions in terms of `ROW_MAX` and `ROW_SUM` of this score."""
    if scores_in(expr) - {score}:
        hint = f"if they are blocks of one softmax, write it over all the keys; otherwise {refusal.RUNS_AS_WRITTEN}"
        raise refusal.Refusal("the weights are normalised by other scores than their own", hint)

    @recursive
    def resolved(part: Expr) -> Expr:
        if not part.has_reduction:
            return part
        if part.op == MatchOp.KEY_MAX:
            return ROW_MAX if part.args[0] is score else resolved(_split_exponent(part.args[0])[1])
        if part.op == MatchOp.KEY_SUM:
            return apply("mul", ROW_SUM, resolved(factors(part.args[0])[Term(score)]))
        return rebuild(part, map(resolved, part.args))

    return resolved(expr)
