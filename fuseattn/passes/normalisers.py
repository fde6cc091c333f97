"""Softmax in any spelling, as algebra over the statistics that the kernel keeps for each row.

Reductions over the keys lift to `key_max` and `key_sum`, and `unit_exp(x)` is `exp(x - key_max(x))`, zero where every
`x` is -inf. The weights must then be a sum of terms, each a factor for the row times one such exponential.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch

from ..ir.build import all_of, apply, negate, rebuild, rewrite, substitute, where
from ..ir.dtypes import DType
from ..ir.expr import FALSE, ROW_MAX, ROW_SUM, TRUE, Expr, const, node, walk
from . import refusal
from .index import ZERO, Index, variables_in
from .pointwise import Unsupported
from .sizes import plain, product
from .trace import Value
from .views import replaced

if TYPE_CHECKING:
    from .lift import Lifter

MATMULS = ("mm", "bmm", "mv")
SOFTMAXES = ("_softmax", "_safe_softmax")
_WHOLE_ROW = (*SOFTMAXES, "_log_softmax")
_MAX_EXTRA_COLUMNS = 16
_LOWEST = torch.finfo(torch.float32).min
_NEXT_LOWEST = _LOWEST * (1 - 2**-24)


def is_reduction(value: Value) -> bool:
    if value.name == "max":
        return "other" not in value.named
    return value.name in (*_WHOLE_ROW, "amax", "sum", "logsumexp", "any", "all")


def reduced_axis(value: Value) -> int:
    axes = value.named.get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    if not axes or len(axes) != 1 or value.part or not value.inputs[0].shape:
        raise Unsupported
    return axes[0] % len(value.inputs[0].shape)


def _over_keys(name: str, body: Expr) -> Expr:
    reads = body.reads | {"normalised"}
    return node(name, DType.FLOAT32, [body], reads=reads if name == "unit_exp" else reads - {"key"})


def _total(name: str, keyed: Expr, extras: list[Expr]) -> Expr:
    combine = functools.partial(apply, "maximum" if name == "key_max" else "add")
    return functools.reduce(combine, extras, _over_keys(name, keyed))


def lift_reduction(lifter: Lifter, value: Value, index: Index) -> Expr:
    source, axis = value.inputs[0], reduced_axis(value)
    if len(index) < len(source.shape):
        index = (*index[:axis], ZERO, *index[axis:])
    if any(variable.is_key for variable in variables_in(replaced(index, axis))):
        raise refusal.another_axis(value)
    body, extras = _row(lifter, value, index, axis)
    if value.name in ("any", "all") and body.dtype is DType.BOOL and not extras:
        return _is_empty(body) if value.name == "all" else negate(_is_empty(negate(body)))
    if not body.dtype.is_float or value.name in ("any", "all"):
        raise Unsupported
    if value.name in ("amax", "max", "sum"):
        return _total("key_sum" if value.name == "sum" else "key_max", body, extras)
    peak = _total("key_max", body, extras)
    shift = functools.partial(_shifted_exp, peak=peak)
    weight = shift(body) if extras else _over_keys("unit_exp", body)
    total = _total("key_sum", weight, [shift(extra) for extra in extras])
    if value.name == "logsumexp":
        return where(apply("eq", apply("abs", peak), float("inf")), peak, apply("add", peak, apply("log", total)))
    if lifter.lift(source, index) is not body:
        raise refusal.another_axis(value)
    if value.name == "_log_softmax":
        return apply("sub", apply("sub", body, peak), apply("log", total))
    inverse = apply("div", 1.0, total)
    return apply(
        "mul", weight, where(apply("eq", total, 0.0), 0.0, inverse) if value.name == "_safe_softmax" else inverse
    )


def _is_empty(hidden: Expr) -> Expr:
    """`(scores == -inf).all(-1)`, which the row's maximum tells."""
    if hidden.op != "eq" or hidden.args[1] is not const(-math.inf):
        raise Unsupported
    return apply("eq", _over_keys("key_max", hidden.args[0]), -math.inf)


def _shifted_exp(x: Expr, peak: Expr) -> Expr:
    return apply("exp", apply("sub", x, peak))


def _row(lifter: Lifter, value: Value, index: Index, axis: int) -> tuple[Expr, list[Expr]]:
    """The reduced row: an expression over the keys, and one for each further column, such as a sink."""
    source = value.inputs[0]
    keys = product(variable.size for variable in lifter.key.variables)
    extra = plain(source.shape[axis] - keys)
    if value.name in _WHOLE_ROW and index[axis] + -index[axis].offset != lifter.key:
        on_keys = any(variable.is_key for variable in index[axis].variables)
        raise refusal.irregular_layout() if on_keys else refusal.another_axis(value)
    if not isinstance(extra, int) or not 0 <= extra <= _MAX_EXTRA_COLUMNS:
        raise refusal.weights_changed() if value.name in _WHOLE_ROW else refusal.another_axis(value)
    for start in [index[axis].offset] if value.name in _WHOLE_ROW else dict.fromkeys((0, extra)):
        columns = [*range(start), *(keys + n for n in range(start, extra))]
        extras = [lifter.lift(source, replaced(index, axis, ZERO + column)) for column in columns]
        if not any("key" in column.reads for column in extras):
            lifter.softmax_index = replaced(index, axis, lifter.key + start)
            return lifter.lift(source, lifter.softmax_index), extras
    raise refusal.weights_changed()


def _split_exponent(exponent: Expr) -> tuple[Expr, Expr]:
    """The exponent as a score and its largest value, which differ by what reductions of the row were subtracted."""
    if "normalised" not in exponent.reads:
        return exponent, _over_keys("key_max", exponent)
    keyed = [n for n, arg in enumerate(exponent.args) if "key" in arg.reads]
    if (exponent.op == "add" and len(keyed) == 1) or (exponent.op == "sub" and keyed == [0]):
        score, peak = _split_exponent(exponent.args[keyed[0]])
        return score, apply(exponent.op, *(peak if "key" in arg.reads else arg for arg in exponent.args))
    if exponent.op == "cast":
        return _split_exponent(exponent.args[0])
    hint = "between the matmuls, use only elementwise operators and one softmax"
    raise refusal.Refusal("the scores depend on a reduction of their own row", hint)


def factors(weights: Expr, may_drop: bool = False) -> dict[Expr, Expr]:
    """The weights as a sum of `factor * unit_exp(score)`: each score's factor, which still holds reductions.

    With `may_drop`, a term may also be multiplied by zeros and ones. `undropped` takes its score apart.
    """
    inside = functools.partial(factors, may_drop=may_drop)
    args = weights.args
    keyed = [n for n, arg in enumerate(args) if "key" in arg.reads]
    if weights.op in ("exp", "unit_exp") and keyed:
        score, peak = _split_exponent(args[0])
        if weights.op == "exp":
            return {score: apply("exp", peak)}
        # A shift changes nothing, unless it is itself infinite or NaN.
        return {score: const(1.0) if score is args[0] else apply("exp", apply("sub", peak, peak))}
    if weights.op in ("add", "sub") and len(keyed) == 2:
        left, right = map(inside, args)
        return {score: apply(weights.op, left.get(score, 0.0), right.get(score, 0.0)) for score in left | right}
    if weights.op == "cast" and weights.dtype.is_float and keyed:
        return inside(args[0])
    if (weights.op == "mul" and len(keyed) == 1) or (weights.op == "div" and keyed == [0]):
        inner = inside(args[keyed[0]])
        return {score: apply(weights.op, *(f if "key" in a.reads else a for a in args)) for score, f in inner.items()}
    try:
        if not (zeroed := _as_zeroed(weights)):
            raise refusal.weights_changed()
        if "key" in zeroed[0].reads:
            return _with_keys_zeroed(*zeroed)
        return {score: where(zeroed[0], factor, 0.0) for score, factor in inside(zeroed[1]).items()}
    except refusal.Refusal:
        if may_drop and (dropped := _with_keys_dropped(weights)):
            return dropped
        raise


def _with_keys_dropped(weights: Expr) -> dict[Expr, Expr] | None:
    """A product with a mask, which unlike a choice keeps the NaNs of its row."""
    for rest, mask in (weights.args, weights.args[::-1]) if weights.op == "mul" else ():
        if (zeroed := _as_zeroed(mask)) and zeroed[1].is_const and not mask.reads & {"score", "normalised"}:
            terms = {}
            for term, factor in factors(rest, may_drop=True).items():
                score, kept = undropped(term)
                dropped = node("dropped", DType.FLOAT32, [score, all_of(kept or TRUE, zeroed[0])])
                terms[dropped] = apply("mul", factor, zeroed[1])
            return terms
    return None


def undropped(term: Expr) -> tuple[Expr, Expr | None]:
    """A term's score, and the condition under which a weight is kept."""
    return (term.args[0], term.args[1]) if term.op == "dropped" else (term, None)


def _as_zeroed(weights: Expr) -> tuple[Expr, Expr] | None:
    """A condition and what the weights are where it holds, if they are zero elsewhere."""
    args = weights.args
    if weights.op == "where" and args[1:].count(const(0.0)) == 1:
        return (negate(args[0]), args[2]) if args[1] is const(0.0) else (args[0], args[1])
    for kept, indicator in (args, args[::-1]) if weights.op == "mul" else ():
        if indicator.op == "where" and set(indicator.args[1:]) == {const(0.0), const(1.0)}:
            condition = indicator.args[0] if indicator.args[1].value else negate(indicator.args[0])
            # Zero times NaN is NaN, so a product spares no row that a mask of -inf has left without a maximum.
            hidden = {_given(score, condition, False) for score in factors(kept) if "normalised" in kept.reads}
            if const(-math.inf) not in hidden:
                return condition, kept
    return None


def _given(expr: Expr, condition: Expr, holds: bool) -> Expr:
    return substitute(expr, {condition: TRUE if holds else FALSE, negate(condition): FALSE if holds else TRUE})


def _with_keys_zeroed(visible: Expr, kept: Expr) -> dict[Expr, Expr]:
    """This leaves a softmax if it drops only NaN rows, or keys that had no weight unless their row is all hidden."""
    inner = factors(kept)
    if len(inner) != 1:
        raise refusal.weights_changed()
    ((score, factor),) = inner.items()
    if visible is apply("eq", kept, kept):  # nan_to_num
        total = apply("mul", _row_sum(score), factor)
        return {score: where(apply("eq", total, total), factor, 0.0)}
    if "score" in visible.reads:
        raise refusal.weights_changed()
    if kept is apply("exp", score):  # the row was never shifted, so the mask can move inside the exponential
        return factors(apply("exp", where(visible, score, -math.inf)))
    hidden, shown = _given(score, visible, False), _given(score, visible, True)
    if not hidden.is_const or not hidden.value <= torch.finfo(torch.float16).min:
        raise refusal.weights_changed()
    if _least_offset(shown) > hidden.value / 4:
        return {score: where(apply("le", _over_keys("key_max", score), hidden.value * 0.99), 0.0, factor)}
    if hidden.value > -math.inf or factor is not apply("div", 1.0, _row_sum(score)):
        raise refusal.weights_changed()
    # A row that another mask empties stays NaN. Its keys take the lowest number, so that the maximum tells which.
    marked = where(apply("eq", shown, -math.inf), _LOWEST, apply("maximum", shown, _NEXT_LOWEST))
    score = where(visible, marked, -math.inf)
    peak = _over_keys("key_max", score)
    inverse = where(apply("eq", peak, _LOWEST), math.nan, apply("div", 1.0, _row_sum(score)))
    return {score: where(apply("eq", peak, -math.inf), 0.0, inverse)}


def _row_sum(score: Expr) -> Expr:
    return _over_keys("key_sum", _over_keys("unit_exp", score))


def _least_offset(score: Expr) -> float:
    """A lower bound on what is added to the dot products."""

    def without_products(expr: Expr) -> Expr | None:
        return const(0.0) if expr.op == "product" or (expr.op == "load" and expr.value.name in MATMULS) else None

    return rewrite(score, without_products).bounds[0]


def scores_in(expr: Expr) -> set[Expr]:
    """The scores whose reductions an expression of the row reads."""
    found: set[Expr] = set()
    for reduction in walk(expr):
        if reduction.op == "key_max":
            found.add(_split_exponent(reduction.args[0])[0])
        elif reduction.op == "key_sum":
            found |= set(factors(reduction.args[0]))
    return found


def over_statistics(expr: Expr, score: Expr) -> Expr:
    """An expression of the row, with its reductions in terms of `ROW_MAX` and `ROW_SUM` of this score."""
    if scores_in(expr) - {score}:
        raise refusal.Refusal("the weights are normalised by other scores than their own", "use one softmax")

    @functools.cache
    def resolved(part: Expr) -> Expr:
        if "normalised" not in part.reads:
            return part
        if part.op == "key_max":
            return ROW_MAX if part.args[0] is score else resolved(_split_exponent(part.args[0])[1])
        if part.op == "key_sum":
            return apply("mul", ROW_SUM, resolved(factors(part.args[0])[score]))
        return rebuild(part, map(resolved, part.args))

    return resolved(expr)
