"""A softmax in any spelling, as algebra over the statistics that the kernel keeps for each row.

The weights must be a sum of terms `factor * shifted_exp(score)`, where the factor is the same for all keys of a row.
Each term is one call of the operator, and its factor becomes that call's output expression.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ...ir.build import all_of, apply, cast, negate, rebuild, substitute, where
from ...ir.dtypes import DType
from ...ir.expr import FALSE, ROW_MAX, ROW_SUM, TRUE, Expr, const, node
from ...ir.primitives import MatchOp
from ...ir.recursion import recursive
from ..index.reductions import key_max, key_sum, shifted_exp
from ..trace import refusal
from .exponents import offset_of, split_exponent, times

_LOWEST = torch.finfo(torch.float32).min
_NEXT_LOWEST = _LOWEST * (1 - 2**-24)
_REDUCTIONS = MatchOp.KEY_MAX, MatchOp.KEY_SUM, MatchOp.SHIFTED_EXP
_KEY_COUNT = key_sum(const(1.0))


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
def factors(weights: Expr, may_drop: bool = False) -> Factors:
    """The weights as a sum of `factor * shifted_exp(score)`: each term's factor, which still holds reductions.

    With `may_drop`, a term may also be multiplied by zeros and ones, which become its dropout mask.
    """
    inside = functools.partial(factors, may_drop=may_drop)
    args = weights.args
    keyed = [n for n, arg in enumerate(args) if "key" in arg.reads]
    if weights.op == "exp2" and keyed:
        return inside(apply("exp", times(args[0], math.log(2))))
    if weights.op in ("exp", MatchOp.SHIFTED_EXP) and keyed:
        score, row_max = split_exponent(args[0])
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
    if weights.op == "where" and len(keyed) == 1 and keyed != [0] and const(0.0) not in args[1:]:
        kept = args[0] if keyed == [1] else negate(args[0])
        return _with_rows_replaced(kept, args[keyed[0]], args[3 - keyed[0]])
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


def _with_rows_replaced(kept: Expr, weights: Expr, number: Expr) -> Factors:
    """`where(kept, weights, number)`, by rows. A replaced row gets equal scores, and so the mean of the values."""
    inner = factors(weights)
    if len(inner) != 1 or any("score" in x.reads or x.has_reduction for x in (kept, number)):
        raise refusal.weights_changed()
    ((term, factor),) = inner.items()
    score = where(kept, term.score, 0.0)

    @recursive
    def of_new_score(part: Expr) -> Expr:
        if part is term.score or not ("score" in part.reads or part.has_reduction):
            return score if part is term.score else part
        args = tuple(map(of_new_score, part.args))
        return node(part.op, part.dtype, args) if part.op in _REDUCTIONS else rebuild(part, args)

    replaced = apply("mul", apply("mul", number, _KEY_COUNT), apply("div", 1.0, _row_sum(score)))
    return {Term(score): where(kept, of_new_score(factor), replaced)}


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
    if offset_of(shown).bounds[0] > hidden.number / 4:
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


@recursive
def scores_in(expr: Expr) -> frozenset[Expr]:
    """The scores whose reductions an expression of the row reads."""
    own: list[Expr] = []
    parts = list(expr.args) if expr.has_reduction and expr is not _KEY_COUNT else []
    if expr.op == MatchOp.KEY_MAX:
        score, row_max = split_exponent(expr.args[0])
        own, parts = [score], [row_max] * (row_max is not expr)
    elif expr.op == MatchOp.KEY_SUM and parts:
        terms = factors(expr.args[0])
        own, parts = [term.score for term in terms], list(terms.values())
    return frozenset(own).union(*map(scores_in, parts))


def over_statistics(expr: Expr, score: Expr, keys: Expr) -> Expr:
    """The expression with its reductions in terms of `ROW_MAX` and `ROW_SUM` of this score over `keys`."""
    if scores_in(expr) - {score}:
        hint = f"if they are blocks of one softmax, write it over all the keys; otherwise {refusal.RUNS_AS_WRITTEN}"
        raise refusal.Refusal("the weights are normalised by other scores than their own", hint)

    @recursive
    def resolved(part: Expr) -> Expr:
        if not part.has_reduction:
            return part
        if part is _KEY_COUNT:
            return cast(keys, DType.FLOAT32)
        if part.op == MatchOp.KEY_MAX:
            return ROW_MAX if part.args[0] is score else resolved(split_exponent(part.args[0])[1])
        if part.op == MatchOp.SHIFTED_EXP:
            if part.args[0] is not score:
                raise refusal.weights_changed()
            return apply("exp", apply("sub", score, where(apply("eq", ROW_MAX, -math.inf), 0.0, ROW_MAX)))
        if part.op == MatchOp.KEY_SUM:
            return apply("mul", ROW_SUM, resolved(factors(part.args[0])[Term(score)]))
        return rebuild(part, map(resolved, part.args))

    return resolved(expr)
