"""The operations of the expression language, one row each.

A row whose name is also that of an ATen operator is matched to it with no further code.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .dtypes import DType, Interval, Number

BoundsRule = Callable[..., Interval | None]
Build = Callable[..., Any]  # makes an expression from an operation's name and its arguments
SlopeRule = Callable[..., tuple[Any, ...]]  # from a `Build`, the result and the arguments: the derivative by each
# By the share of the gradient that the first argument takes at a tie.
LARGER = {0.5: "maximum", 1.0: "clamp_min", 0.0: "saturate_min"}
SMALLER = {0.5: "minimum", 1.0: "clamp_max", 0.0: "saturate_max"}


@dataclass(frozen=True)
class Op:
    name: str
    takes: str  # one letter an argument: f float, i integer, b boolean, n number, a any
    fold: Callable[..., Any]  # on Python numbers
    evaluate: Callable[..., torch.Tensor]
    triton: str  # `math` names accurate functions and `helpers` the module kernels/helpers.py
    bounds: BoundsRule | None = None  # None: monotonic in each argument, so the extremes lie at the corners
    approximate: str | None = None  # faster Triton text, accurate enough beside half-precision scores
    predicate: bool = False
    costly: bool = False  # cheaper to load than to compute once for each tile
    slopes: SlopeRule = lambda _, result, *args: (0,) * len(args)

    def interval(self, dtype: DType, arguments: Sequence[Interval]) -> Interval:
        """Bounds of the result, NaN aside."""
        found = self.bounds(*arguments) if self.bounds else _corners(self.fold, *arguments)
        low, high = dtype.limits
        if found is None or found[0] < low or found[1] > high:
            return low, high
        return dtype.convert(found[0]), dtype.convert(found[1])


def _corners(function: Callable[..., Any], *arguments: Interval) -> Interval | None:
    try:
        values = [function(*corner) for corner in itertools.product(*arguments)]
    except (ArithmeticError, ValueError):
        return None
    numbers = [value for value in values if value == value]
    return (min(numbers), max(numbers)) if numbers else None


def _within(low: float, high: float) -> BoundsRule:
    return lambda *_: (low, high)


def _product_bounds(left: Interval, right: Interval) -> Interval | None:
    return _corners(lambda a, b: a * b if a and b else 0, left, right)


def _quotient_bounds(function: Callable[..., Any]) -> BoundsRule:
    return lambda top, bottom: None if bottom[0] <= 0 <= bottom[1] else _corners(function, top, bottom)


def _remainder_bounds(_: Interval, divisor: Interval) -> Interval:
    return min(0, divisor[0] + 1), max(0, divisor[1] - 1)


def _abs_bounds(value: Interval) -> Interval:
    return max(0, value[0], -value[1]), max(-value[0], value[1])


def _equal_bounds(left: Interval, right: Interval) -> Interval:
    return left[0] == left[1] == right[0] == right[1], left[0] <= right[1] and right[0] <= left[1]


def _bit_bounds(left: Interval, right: Interval) -> Interval | None:
    return (0, 2 ** int(max(left[1], right[1])).bit_length() - 1) if min(left[0], right[0]) >= 0 else None


def _keeping_nan(choose: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    return lambda a, b: choose(a, b) if a == a and b == b else math.nan


def _rounding(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: float(function(x)) if math.isfinite(x) else x


def _function(name: str, slope: SlopeRule, bounds: BoundsRule | None = None, approximate: str | None = None) -> Op:
    fold, evaluate = getattr(math, name), getattr(torch, name)
    return Op(name, "f", fold, evaluate, f"math.{name}({{0}})", bounds, approximate, costly=True, slopes=slope)


def _extreme(name: str, larger: bool, tie: float) -> Op:
    function, text = "maximum" if larger else "minimum", "({0}, {1}, tl.PropagateNan.ALL)"

    def slopes(f: Build, _: Any, a: Any, b: Any) -> tuple[Any, ...]:
        first = f("where", f("lt", a, b) if larger else f("lt", b, a), 0.0, f("where", f("eq", a, b), tie, 1.0))
        return first, f("sub", 1.0, first)

    def evaluate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result = getattr(torch, function)(a, b)
        return result if tie == 0.5 else torch.where(a == b, a if tie else b, result)

    return Op(name, "nn", _keeping_nan(max if larger else min), evaluate, f"tl.{function}{text}", slopes=slopes)


def _power_slopes(f: Build, power: Any, base: Any, exponent: Any) -> tuple[Any, ...]:
    by_base = f("mul", exponent, f("pow", base, f("sub", exponent, 1.0)))
    flat = f("logical_and", f("eq", base, 0.0), f("le", 0.0, exponent))
    return f("where", f("eq", exponent, 0.0), 0.0, by_base), f("where", flat, 0.0, f("mul", power, f("log", base)))


def _sign(f: Build, _: Any, x: Any) -> tuple[Any, ...]:
    return (f("where", f("lt", 0.0, x), 1.0, f("where", f("lt", x, 0.0), -1.0, 0.0)),)


_ROWS = [
    Op("add", "nn", operator.add, torch.add, "{0} + {1}", slopes=lambda *_: (1, 1)),
    Op("sub", "nn", operator.sub, torch.sub, "{0} - {1}", slopes=lambda *_: (1, -1)),
    Op("mul", "nn", operator.mul, torch.mul, "{0} * {1}", _product_bounds, slopes=lambda f, y, a, b: (b, a)),
    Op("div", "ff", operator.truediv, torch.div, "helpers.divide({0}, {1})", _quotient_bounds(operator.truediv),
       approximate="{0} * (1.0 / {1})", slopes=lambda f, y, a, b: (f("div", 1.0, b), f("mul", y, f("div", -1.0, b)))),
    Op("floor_divide", "ii", operator.floordiv, torch.floor_divide, "helpers.floor_divide({0}, {1})",
       _quotient_bounds(operator.floordiv)),
    Op("remainder", "ii", operator.mod, torch.remainder, "helpers.remainder({0}, {1})", _remainder_bounds),
    Op("wrapping_mul", "ii", lambda a, b: DType.INT32.convert(a * b), lambda a, b: (a * b).int(),
       "tl.cast({0}, tl.int32) * tl.cast({1}, tl.int32)", _within(*DType.INT32.limits)),
    Op("abs", "n", abs, torch.abs, "tl.abs({0})", _abs_bounds, slopes=_sign),
    *(_extreme(name, name in LARGER.values(), tie) for tie, name in (*LARGER.items(), *SMALLER.items())),
    Op("floor", "f", _rounding(math.floor), torch.floor, "tl.floor({0})"),
    Op("ceil", "f", _rounding(math.ceil), torch.ceil, "tl.ceil({0})"),
    Op("round", "f", _rounding(round), torch.round, "math.rint({0})"),
    Op("le", "nn", operator.le, torch.le, "{0} <= {1}", predicate=True),
    Op("lt", "nn", operator.lt, torch.lt, "{0} < {1}", predicate=True),
    Op("eq", "nn", operator.eq, torch.eq, "{0} == {1}", _equal_bounds, predicate=True),
    Op("logical_and", "bb", operator.and_, torch.logical_and, "{0} & {1}", predicate=True),
    Op("logical_or", "bb", operator.or_, torch.logical_or, "{0} | {1}", predicate=True),
    Op("logical_xor", "bb", operator.xor, torch.logical_xor, "{0} ^ {1}", predicate=True),
    Op("logical_not", "b", operator.not_, torch.logical_not, "~{0}", predicate=True),
    Op("bitwise_and", "ii", operator.and_, torch.bitwise_and, "{0} & {1}", _bit_bounds),
    Op("bitwise_or", "ii", operator.or_, torch.bitwise_or, "{0} | {1}", _bit_bounds),
    Op("bitwise_xor", "ii", operator.xor, torch.bitwise_xor, "{0} ^ {1}", _bit_bounds),
    Op("where", "bnn", lambda c, a, b: a if c else b, torch.where, "tl.where({0}, {1}, {2})"),
    Op("cast", "n", lambda x: x, lambda x: x, "{0}", slopes=lambda *_: (1,)),
    Op("frozen", "f", lambda x: x, torch.detach, "{0}"),
    Op("pow", "ff", math.pow, torch.pow, "math.pow({0}, {1})", _within(-math.inf, math.inf), costly=True,
       slopes=_power_slopes),
    Op("exp2", "f", lambda x: 2.0**x, torch.exp2, "math.exp2({0})", approximate="tl.exp2({0})", costly=True,
       slopes=lambda f, y, x: (f("mul", y, math.log(2)),)),
    Op("rsqrt", "f", lambda x: 1 / math.sqrt(x), torch.rsqrt, "math.rsqrt({0})", _within(0, math.inf), costly=True,
       slopes=lambda f, y, x: (f("mul", f("mul", y, y), f("mul", y, -0.5)),)),
    Op("sigmoid", "f", lambda x: 0.5 + 0.5 * math.tanh(x / 2), torch.sigmoid,
       "helpers.divide(1.0, 1.0 + math.exp(-{0}))", approximate="helpers.fast_sigmoid({0})", costly=True,
       slopes=lambda f, y, x: (f("mul", y, f("sub", 1.0, y)),)),
    _function("exp", lambda f, y, x: (y,), approximate="tl.exp({0})"),
    _function("tanh", lambda f, y, x: (f("sub", 1.0, f("mul", y, y)),), approximate="helpers.fast_tanh({0})"),
    _function("expm1", lambda f, y, x: (f("add", y, 1.0),)),
    _function("log", lambda f, y, x: (f("div", 1.0, x),)),
    _function("log2", lambda f, y, x: (f("div", 1 / math.log(2), x),)),
    _function("log10", lambda f, y, x: (f("div", 1 / math.log(10), x),)),
    _function("log1p", lambda f, y, x: (f("div", 1.0, f("add", x, 1.0)),)),
    _function("sqrt", lambda f, y, x: (f("div", 0.5, y),)),
    _function("erf", lambda f, y, x: (f("div", 2 / math.sqrt(math.pi), f("exp", f("mul", x, x))),)),
    _function("atan", lambda f, y, x: (f("div", 1.0, f("add", f("mul", x, x), 1.0)),)),
    _function("sin", lambda f, y, x: (f("cos", x),), _within(-1, 1)),
    _function("cos", lambda f, y, x: (f("mul", f("sin", x), -1.0),), _within(-1, 1)),
]  # fmt: skip
OPS = {row.name: row for row in _ROWS}
