"""Whether a site needs its rows' true maxima, or any number near them.

A kernel may measure a row's weights from a point below its maximum. `ROW_MAX` is then lower by some amount, and
`ROW_SUM` and `WEIGHTED` are larger by its exponential. A softmax, a sink and a log-sum-exp are all unmoved by that.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .build import Terms, apply
from .expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr, const, walk
from .spec import Spec
from .table import LARGER, SMALLER

_FAR = 2.0**29  # beyond this, float32's numbers lie further apart than a kernel's point does from the maximum


class _Response(NamedTuple):
    """How a value moves, in multiples of the unknown amounts by which certain others do."""

    added: Terms
    exponent: Terms  # of the factor that multiplies it


_UNMOVED = _Response({}, {})


@functools.lru_cache(maxsize=1024)
def needs_true_max(spec: Spec) -> bool:
    return not spec.any_shift and _moves(spec, for_gradients=False)


@functools.lru_cache(maxsize=1024)
def differentiates_max(spec: Spec) -> bool:
    """Whether the keys that reach their row's maximum take a gradient of their own for that."""
    return _moves(spec, for_gradients=True)


def _moves(spec: Spec, for_gradients: bool) -> bool:
    results = (spec.output, *spec.row_outputs)
    known: dict[Expr, _Response | None] = {ROW_MAX: _Response({ROW_MAX: 1}, {})}
    known |= dict.fromkeys((ROW_SUM, WEIGHTED), _Response({}, {ROW_MAX: -1}))
    for expr in walk(*results):
        if expr.op == "frozen":
            known[expr] = _UNMOVED if for_gradients else known[expr.args[0]]
        elif expr.op == "exp" and expr.args[0] is ROW_MAX and not for_gradients:
            known[expr] = None  # it would underflow sooner
        elif expr not in known:
            args = [response for arg in expr.args if (response := known[arg])]
            followed = _response(expr, args) if len(args) == len(expr.args) else None
            known[expr] = _UNMOVED if _is_robust_test(expr, known) else followed
    return any(known[result] != _UNMOVED for result in results)


def _response(expr: Expr, args: list[_Response]) -> _Response | None:
    """None where nothing later can undo the move."""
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
        if condition is apply("eq", apply("abs", branches[0]), math.inf):
            return args[2]
        finite = [
            response
            for branch, response in zip(branches, args[1:], strict=True)
            if adds or not branch.is_const or 0 < abs(branch.value) < math.inf
        ]
        if finite[0] == finite[-1]:
            return finite[0]
    # A choice moves by an amount of its own, which is no larger than those of its arguments.
    return (
        _Response({expr: 1}, {}) if expr.op in ("where", *LARGER.values(), *SMALLER.values()) and not scales else None
    )


def _is_robust_test(expr: Expr, known: dict[Expr, _Response | None]) -> bool:
    """For NaN, for a sum of zero, or for a row that is hidden."""
    if expr.op not in ("eq", "le", "lt"):
        return False
    tested, limit = expr.args
    if expr.op == "eq" and (response := known[tested]) and not response.added and limit in (tested, const(0.0)):
        return True
    moved = {part.op for part in walk(tested) if part.reads & {"row_max", "row_sum", "weighted"}}
    return limit.is_const and abs(limit.value) > _FAR and moved <= {"row_max", "abs", "maximum"}


def _sum(left: Terms, right: Terms, sign: int) -> Terms:
    return {atom: total for atom in left | right if (total := left.get(atom, 0) + sign * right.get(atom, 0))}
