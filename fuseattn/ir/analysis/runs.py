"""Conditions that hold on runs of keys, whose ends a kernel can compute once for a whole row.

A window over an image or a video is one: it bounds the key's quotients and remainders by the sizes of the grid.
"""

from __future__ import annotations

import functools

from ..build import all_of, any_of, apply
from ..expr import INDEX_LIMIT, Expr
from ..recursion import recursive

_SHORT, _LONG = 24, 2**24  # periods. A short one repeats so often in a tile that comparing each key is faster


def period_of(side: Expr) -> int | None:
    """Of `key % period`. A multiple of eight may be short: see `codegen/key_bits.py`."""
    period = _divisor(side) if side.op == "remainder" and side.args[0].op == "key" else 0
    return period if period >= _SHORT or (period and period % 8 == 0) else None


@recursive
def is_key_range(condition: Expr) -> bool:
    """Whether it comes down to comparing the key, or its place in a period, with limits that a row's keys share."""
    if condition.op in ("logical_and", "logical_or"):
        return all(map(is_key_range, condition.args))
    if (simpler := towards_the_key(condition)) is not None:
        return is_key_range(simpler)
    keyed = [arg for arg in condition.args if arg.reads & {"key", "score"}]
    return condition.op == "le" and len(keyed) == 1 and (keyed[0].op == "key" or period_of(keyed[0]) is not None)


@functools.lru_cache(maxsize=1024)
def towards_the_key(comparison: Expr) -> Expr | None:
    """The same condition with one operation taken off the side that reads the key, where there is a rule for that."""
    if comparison.op not in ("le", "eq") or not comparison.args[0].dtype.is_int or "score" in comparison.reads:
        return None
    limit, keyed = sorted(comparison.args, key=lambda side: "key" in side.reads)
    if "key" in limit.reads or "load" in keyed.reads or max(map(abs, (*limit.bounds, *keyed.bounds))) > 4 * INDEX_LIMIT:
        return None
    if comparison.op == "eq":
        return all_of(apply("le", keyed, limit), apply("le", limit, keyed)) if "key" in keyed.reads else None
    is_upper = limit is comparison.args[1]
    if keyed.op == "abs":
        inner, negative = keyed.args[0], apply("mul", limit, -1)
        if is_upper:
            return all_of(apply("le", inner, limit), apply("le", negative, inner))
        return any_of(apply("le", limit, inner), apply("le", inner, negative))
    if (quotient := _as_quotient(keyed)) is None:
        return None
    dividend, divisor = quotient
    least = apply("mul", limit, divisor)
    return apply("le", dividend, apply("add", least, divisor - 1)) if is_upper else apply("le", least, dividend)


def _as_quotient(expr: Expr) -> tuple[Expr, int] | None:
    """A dividend and a divisor. `x // width % height` is `x % (width * height) // width`."""
    if expr.op == "floor_divide" and (divisor := _divisor(expr)):
        return expr.args[0], divisor
    if expr.op == "remainder" and (height := _divisor(expr)) and (inner := _as_quotient(expr.args[0])):
        dividend, width = inner
        return (apply("remainder", dividend, width * height), width) if width * height < _LONG else None
    return None


def _divisor(expr: Expr) -> int:
    """Zero unless it is a small positive constant."""
    divisor = expr.args[1]
    return divisor.value_as(int) if divisor.is_const and divisor.dtype.is_int and 0 < divisor.number < _LONG else 0
