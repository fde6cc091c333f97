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


def _function(name: str, bounds: BoundsRule | None = None, approximate: str | None = None) -> Op:
    fold, evaluate = getattr(math, name), getattr(torch, name)
    return Op(name, "f", fold, evaluate, f"math.{name}({{0}})", bounds, approximate, costly=True)


_ROWS = [
    Op("add", "nn", operator.add, torch.add, "{0} + {1}"),
    Op("sub", "nn", operator.sub, torch.sub, "{0} - {1}"),
    Op("mul", "nn", operator.mul, torch.mul, "{0} * {1}", _product_bounds),
    Op("div", "ff", operator.truediv, torch.div, "helpers.divide({0}, {1})", _quotient_bounds(operator.truediv),
       approximate="{0} * (1.0 / {1})"),
    Op("floor_divide", "ii", operator.floordiv, torch.floor_divide, "helpers.floor_divide({0}, {1})",
       _quotient_bounds(operator.floordiv)),
    Op("remainder", "ii", operator.mod, torch.remainder, "helpers.remainder({0}, {1})", _remainder_bounds),
    Op("abs", "n", abs, torch.abs, "tl.abs({0})", _abs_bounds),
    Op("minimum", "nn", _keeping_nan(min), torch.minimum, "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"),
    Op("maximum", "nn", _keeping_nan(max), torch.maximum, "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"),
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
    Op("cast", "n", lambda x: x, lambda x: x, "{0}"),
    Op("pow", "ff", math.pow, torch.pow, "math.pow({0}, {1})", _within(-math.inf, math.inf), costly=True),
    Op("exp2", "f", lambda x: 2.0**x, torch.exp2, "math.exp2({0})", approximate="tl.exp2({0})", costly=True),
    Op("rsqrt", "f", lambda x: 1 / math.sqrt(x), torch.rsqrt, "math.rsqrt({0})", _within(0, math.inf), costly=True),
    Op("sigmoid", "f", lambda x: 0.5 + 0.5 * math.tanh(x / 2), torch.sigmoid,
       "helpers.divide(1.0, 1.0 + math.exp(-{0}))", approximate="helpers.fast_sigmoid({0})", costly=True),
    _function("exp", approximate="tl.exp({0})"),
    _function("tanh", approximate="helpers.fast_tanh({0})"),
    _function("expm1"),
    _function("log"),
    _function("log2"),
    _function("log10"),
    _function("log1p"),
    _function("sqrt"),
    _function("erf"),
    _function("atan"),
    _function("sin", _within(-1, 1)),
    _function("cos", _within(-1, 1)),
]  # fmt: skip
OPS = {row.name: row for row in _ROWS}
