"""Whether a site needs its rows' true maxima, or any number near them.

A kernel that rescales lazily keeps a stale maximum, which is lower than the true one by some unknown `d`. Its state is
then `(row_max - d, row_sum * exp(d), weighted * exp(d))`. This module follows `d` through a spec's outputs to see
whether it cancels, as it does in a softmax, a sink and a log-sum-exp.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..build import Terms, apply
from ..expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr, const, walk
from ..primitives import SOFTMAX_STATE
from ..spec import Spec
from ..table import LARGER, SMALLER, STOP_GRADIENT

_FAR = 2.0**29  # beyond this, the spacing of float32 numbers exceeds any `d`


class _Response(NamedTuple):
    """A value `x` becomes `x * exp(exponent) + added`. Each is a sum of multiples of the shifts of other nodes."""

    added: Terms
    exponent: Terms


_UNMOVED = _Response({}, {})


@functools.lru_cache(maxsize=1024)
def needs_true_max(spec: Spec) -> bool:
    """With no softmax, it must stay at zero."""
    return not spec.has_softmax or (not spec.any_shift and _moves((spec.output, *spec.row_outputs), False))


@functools.lru_cache(maxsize=1024)
def differentiates_max(spec: Spec) -> bool:
    """Whether a gradient flows through `row_max` without cancelling, as when the maximum itself is returned."""
    return spec.has_softmax and not spec.any_shift and _moves((spec.output, *spec.row_outputs), True)


def shift_cancels(*results: Expr) -> bool:
    """In their values and in their gradients."""
    return not any(_moves(results, for_gradients) for for_gradients in (False, True))


def _moves(results: tuple[Expr, ...], for_gradients: bool) -> bool:
    known: dict[Expr, _Response | None] = {ROW_MAX: _Response({ROW_MAX: 1}, {})}
    known |= dict.fromkeys((ROW_SUM, WEIGHTED), _Response({}, {ROW_MAX: -1}))
    for expr in walk(*results):
        if expr.op == STOP_GRADIENT:
            known[expr] = _UNMOVED if for_gradients else known[expr.args[0]]
        elif expr.op == "exp" and expr.args[0] is ROW_MAX and not for_gradients:
            known[expr] = None  # it would underflow sooner
        elif expr not in known:
            args = [response for arg in expr.args if (response := known[arg])]
            followed = _response(expr, args) if len(args) == len(expr.args) else None
            known[expr] = _UNMOVED if _is_robust_test(expr, known) else followed
    return any(known[result] != _UNMOVED for result in results)


def _response(expr: Expr, args: list[_Response]) -> _Response | None:
    """None where no later operation can cancel the shift."""
    if all(arg == _UNMOVED for arg in args):
        return _UNMOVED
    if expr.dtype.is_half:
        return None  # it would round differently
    adds, scales = any(arg.added for arg in args), any(arg.exponent for arg in args)
    sign = -1 if expr.op in ("sub", "div") else 1
    if expr.op in ("add", "sub") and not scales:
        return _Response(_sum(args[0].added, args[1].added, sign), {})
    if expr.op in ("add", "sub") and args[0] == args[1]:
        return args[0]
    if expr.op == "sub" and expr.args[0] is const(0.0) and not adds:
        return args[1]
    if expr.op == "mul" and expr.args[1] is const(-1.0) and not scales:
        return _Response(_sum({}, args[0].added, -1), {})
    if expr.op in ("mul", "div") and not adds:
        exponent = _sum(args[0].exponent, args[1].exponent, sign)
        return _Response({}, exponent) if set(exponent.values()) <= {1, -1} else None  # a square may overflow
    if (expr.op == "exp" and not scales) or (expr.op == "log" and not adds):
        return _Response(args[0].exponent, args[0].added)
    if expr.op == "where":
        condition, *branches = expr.args
        if condition in (apply("eq", apply("abs", branches[0]), math.inf), apply("eq", branches[1], -math.inf)):
            return args[2]
        finite = [
            response
            for branch, response in zip(branches, args[1:], strict=True)
            if adds or not branch.is_const or 0 < abs(branch.number) < math.inf
        ]
        if finite[0] == finite[-1]:
            return finite[0]
    # A choice gets an unknown shift of its own, which is no larger than those of its arguments.
    return (
        _Response({expr: 1}, {}) if expr.op in ("where", *LARGER.values(), *SMALLER.values()) and not scales else None
    )


def _is_robust_test(expr: Expr, known: dict[Expr, _Response | None]) -> bool:
    """Whether it is a test that no shift changes: for NaN, for a sum of zero, or for a fully masked row."""
    if expr.op not in ("eq", "le", "lt"):
        return False
    tested, limit = expr.args
    if expr.op == "eq" and (response := known[tested]) and not response.added and limit in (tested, const(0.0)):
        return True
    moved = {part.op for part in walk(tested) if not part.reads.isdisjoint(SOFTMAX_STATE)}
    return limit.is_const and abs(limit.number) > _FAR and moved <= {"row_max", "abs", "maximum"}


def _sum(left: Terms, right: Terms, sign: int) -> Terms:
    return {atom: total for atom in left | right if (total := left.get(atom, 0) + sign * right.get(atom, 0))}
