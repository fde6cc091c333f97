"""The elementwise ops of the expression language, one row each. `primitives.py` declares the others.

A row whose name is also that of an ATen operator is matched to it with no further code.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from .dtypes import DType, Interval, Number, rounded_to_odd

BoundsRule = Callable[..., Interval | None]
Build = Callable[..., Any]  # makes an expression from an operation's name and its arguments
DerivativeRule = Callable[..., tuple[Any, ...]]  # (build, result, *arguments) -> the partial derivative by each
STOP_GRADIENT = "stop_gradient"
WEIGHT = "weight"  # marks a score as the weight itself: see `weights.py`
# Maxima and minima that differ only in their gradient, by the fraction of it that the first argument gets at a tie.
LARGER = {0.5: "maximum", 1.0: "clamp_min", 0.0: "saturate_min"}
SMALLER = {0.5: "minimum", 1.0: "clamp_max", 0.0: "saturate_max"}
_MAX_RELATIVE_ERROR = 2.0**-20  # of a device's transcendental functions
_SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class Op:
    name: str
    takes: str  # one letter an argument: f float, i integer, b boolean, n float or integer
    fold: Callable[..., Any]  # on Python numbers
    evaluate: Callable[..., torch.Tensor]  # on tensors
    bounds: BoundsRule | None = None  # None: monotonic in each argument, so the extremes lie at the corners
    predicate: bool = False  # whether its result is a boolean
    costly: bool = False  # whether loading its result is cheaper than computing it for each tile
    derivatives: DerivativeRule = lambda _, result, *args: (0,) * len(args)
    makes_nan: Callable[..., bool] = lambda *_: False  # from the arguments' bounds: whether it may give NaN
    inexact: bool = False  # whether a device may differ from `fold` in the last bits

    def interval(self, dtype: DType, arguments: Sequence[Interval]) -> Interval:
        """Bounds of the result, NaN aside."""
        found = self.bounds(*arguments) if self.bounds else _corners(self.fold, *arguments)
        found = _widened(found) if found and self.inexact else found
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


def _widened(bounds: Interval) -> Interval:
    """By the error that a device's result may have."""

    def raised(x: Number) -> Number:
        if abs(x) < _SMALLEST_NORMAL:  # subnormals have fewer bits, and may be flushed to zero
            return _SMALLEST_NORMAL if x > 0 else 0.0
        return x * (1 + math.copysign(_MAX_RELATIVE_ERROR, x))

    return -raised(-bounds[0]) + 0.0, raised(bounds[1])


def _within(low: float, high: float) -> BoundsRule:
    return lambda *_: (low, high)


def _product_bounds(left: Interval, right: Interval) -> Interval | None:
    return _corners(lambda a, b: a * b if a and b else 0, left, right)


def _quotient_bounds(function: Callable[..., Any]) -> BoundsRule:
    return lambda top, bottom: None if _has_zero(bottom) else _corners(function, top, bottom)


def _remainder_bounds(_: Interval, divisor: Interval) -> Interval:
    return min(0, divisor[0] + 1), max(0, divisor[1] - 1)


def _abs_bounds(value: Interval) -> Interval:
    return max(0, value[0], -value[1]), max(-value[0], value[1])


def _rsqrt_bounds(value: Interval) -> Interval | None:
    return (0, math.inf) if value[0] > 0 else None  # that of -0.0 is -inf


def _equal_bounds(left: Interval, right: Interval) -> Interval:
    return left[0] == left[1] == right[0] == right[1], left[0] <= right[1] and right[0] <= left[1]


def _bit_bounds(left: Interval, right: Interval) -> Interval | None:
    return (0, 2 ** int(max(left[1], right[1])).bit_length() - 1) if min(left[0], right[0]) >= 0 else None


def _has_zero(bounds: Interval) -> bool:
    return bounds[0] <= 0 <= bounds[1]


def _has_infinity(bounds: Interval) -> bool:
    return any(map(math.isinf, bounds))


def _below(least: float) -> Callable[..., bool]:
    return lambda bounds, *_: bounds[0] < least


def _infinities_cancel(function: Callable[[Number, Number], Number]) -> Callable[[Interval, Interval], bool]:
    return lambda left, right: any(math.isnan(function(a, b)) for a in left for b in right)


def _zero_times_infinity(left: Interval, right: Interval) -> bool:
    return (_has_zero(left) and _has_infinity(right)) or (_has_infinity(left) and _has_zero(right))


def _quotient_is_undefined(top: Interval, bottom: Interval) -> bool:
    return (_has_zero(top) and _has_zero(bottom)) or (_has_infinity(top) and _has_infinity(bottom))


def _fma_fold(a: float, b: float, c: float) -> float:
    is_finite = all(map(math.isfinite, (a, b, c)))
    return rounded_to_odd(Fraction(a) * Fraction(b) + Fraction(c)) if is_finite else a * b + c


def _fma_bounds(a: Interval, b: Interval, c: Interval) -> Interval | None:
    return _corners(operator.add, _product_bounds(a, b) or DType.FLOAT32.limits, c)


def _fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    if c.device.type != "cpu":
        return torch.addcmul(c, a, b)  # which is fused on a GPU, but not on every CPU
    product, c = a.double() * b.double(), c.double()
    total = product + c
    with torch.no_grad():  # as in `rounded_to_odd`, with the error from Knuth's two-sum
        part = total - product
        error = (product - (total - part)) + (c - part)
        moves = (error.abs() > 0) & (total.view(torch.int64) & 1 == 0)
        step = torch.where(moves, torch.nextafter(total, error * math.inf) - total, 0.0)
    return (total + step).float()


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x))) if x == x else x


def _keeping_nan(choose: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    return lambda a, b: choose(a, b) if a == a and b == b else math.nan


def _rounding(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: float(function(x)) if math.isfinite(x) else x


def _function(name: str, derivative: DerivativeRule, bounds: BoundsRule | None = None, **fields: Any) -> Op:
    fold, evaluate = getattr(math, name), getattr(torch, name)
    return Op(name, "f", fold, evaluate, bounds, costly=True, derivatives=derivative, inexact=True, **fields)


def _division(name: str, **fields: Any) -> Op:
    def derivatives(f: Build, quotient: Any, _: Any, bottom: Any) -> tuple[Any, ...]:
        return f("div", 1.0, bottom), f("mul", quotient, f("div", -1.0, bottom))

    return Op(name, "ff", operator.truediv, torch.div, _quotient_bounds(operator.truediv),
              derivatives=derivatives, makes_nan=_quotient_is_undefined, **fields)  # fmt: skip


def _extreme(name: str, larger: bool, tie: float) -> Op:
    function = "maximum" if larger else "minimum"

    def derivatives(f: Build, _: Any, a: Any, b: Any) -> tuple[Any, ...]:
        first = f("where", f("lt", a, b) if larger else f("lt", b, a), 0.0, f("where", f("eq", a, b), tie, 1.0))
        return first, f("sub", 1.0, first)

    def evaluate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result = getattr(torch, function)(a, b)
        return result if tie == 0.5 else torch.where(a == b, a if tie else b, result)

    return Op(name, "nn", _keeping_nan(max if larger else min), evaluate, derivatives=derivatives)


def _power_derivatives(f: Build, power: Any, base: Any, exponent: Any) -> tuple[Any, ...]:
    by_base = f("mul", exponent, f("pow", base, f("sub", exponent, 1.0)))
    flat = f("logical_and", f("eq", base, 0.0), f("le", 0.0, exponent))
    return f("where", f("eq", exponent, 0.0), 0.0, by_base), f("where", flat, 0.0, f("mul", power, f("log", base)))


def _sign(f: Build, _: Any, x: Any) -> tuple[Any, ...]:
    return (f("where", f("lt", 0.0, x), 1.0, f("where", f("lt", x, 0.0), -1.0, 0.0)),)


_ROWS = [
    Op("add", "nn", operator.add, torch.add,
       derivatives=lambda *_: (1, 1), makes_nan=_infinities_cancel(operator.add)),
    Op("sub", "nn", operator.sub, torch.sub,
       derivatives=lambda *_: (1, -1), makes_nan=_infinities_cancel(operator.sub)),
    Op("mul", "nn", operator.mul, torch.mul, _product_bounds,
       derivatives=lambda f, y, a, b: (b, a), makes_nan=_zero_times_infinity),
    Op("fma", "fff", _fma_fold, _fma, _fma_bounds, derivatives=lambda f, y, a, b, c: (b, a, 1), inexact=True,
       makes_nan=lambda *bounds: any(map(_has_infinity, bounds))),
    _division("div", inexact=True),  # on a GPU, a constant divisor becomes its reciprocal, as in eager
    _division("div_rn"),  # IEEE division, rounded to nearest on every device
    Op("floor_divide", "ii", operator.floordiv, torch.floor_divide, _quotient_bounds(operator.floordiv)),
    Op("remainder", "ii", operator.mod, torch.remainder, _remainder_bounds),
    Op("wrapping_mul", "ii", lambda a, b: DType.INT32.convert(a * b), lambda a, b: (a * b).int(),
       _within(*DType.INT32.limits)),
    Op("abs", "n", abs, torch.abs, _abs_bounds, derivatives=_sign),
    *(_extreme(name, name in LARGER.values(), tie) for tie, name in (*LARGER.items(), *SMALLER.items())),
    Op("floor", "f", _rounding(math.floor), torch.floor),
    Op("ceil", "f", _rounding(math.ceil), torch.ceil),
    Op("round", "f", _rounding(round), torch.round),
    Op("le", "nn", operator.le, torch.le, predicate=True),
    Op("lt", "nn", operator.lt, torch.lt, predicate=True),
    Op("eq", "nn", operator.eq, torch.eq, _equal_bounds, predicate=True),
    Op("logical_and", "bb", operator.and_, torch.logical_and, predicate=True),
    Op("logical_or", "bb", operator.or_, torch.logical_or, predicate=True),
    Op("logical_xor", "bb", operator.xor, torch.logical_xor, predicate=True),
    Op("logical_not", "b", operator.not_, torch.logical_not, predicate=True),
    Op("bitwise_and", "ii", operator.and_, torch.bitwise_and, _bit_bounds),
    Op("bitwise_or", "ii", operator.or_, torch.bitwise_or, _bit_bounds),
    Op("bitwise_xor", "ii", operator.xor, torch.bitwise_xor, _bit_bounds),
    Op("where", "bnn", lambda c, a, b: a if c else b, torch.where),
    Op("cast", "n", lambda x: x, lambda x: x, derivatives=lambda *_: (1,)),
    Op(STOP_GRADIENT, "f", lambda x: x, torch.detach),
    Op(WEIGHT, "f", lambda x: x, lambda x: x, _within(-math.inf, math.inf), derivatives=lambda *_: (1,)),
    Op("pow", "ff", math.pow, torch.pow, _within(-math.inf, math.inf), costly=True,
       derivatives=_power_derivatives, makes_nan=_below(0), inexact=True),
    Op("exp2", "f", lambda x: 2.0**x, torch.exp2, costly=True,
       derivatives=lambda f, y, x: (f("mul", y, math.log(2)),), inexact=True),
    Op("rsqrt", "f", lambda x: 1 / math.sqrt(x), torch.rsqrt, _rsqrt_bounds, costly=True,
       derivatives=lambda f, y, x: (f("mul", f("mul", y, y), f("mul", y, -0.5)),), makes_nan=_below(0), inexact=True),
    Op("sigmoid", "f", _sigmoid, torch.sigmoid, costly=True,
       derivatives=lambda f, y, x: (f("mul", y, f("sub", 1.0, y)),), inexact=True),
    _function("exp", lambda f, y, x: (y,)),
    _function("tanh", lambda f, y, x: (f("sub", 1.0, f("mul", y, y)),)),
    _function("expm1", lambda f, y, x: (f("add", y, 1.0),)),
    _function("log", lambda f, y, x: (f("div", 1.0, x),), makes_nan=_below(0)),
    _function("log2", lambda f, y, x: (f("div", 1 / math.log(2), x),), makes_nan=_below(0)),
    _function("log10", lambda f, y, x: (f("div", 1 / math.log(10), x),), makes_nan=_below(0)),
    _function("log1p", lambda f, y, x: (f("div", 1.0, f("add", x, 1.0)),), makes_nan=_below(-1)),
    _function("sqrt", lambda f, y, x: (f("div", 0.5, y),), makes_nan=_below(0)),
    _function("erf", lambda f, y, x: (f("div", 2 / math.sqrt(math.pi), f("exp", f("mul", x, x))),)),
    _function("atan", lambda f, y, x: (f("div", 1.0, f("add", f("mul", x, x), 1.0)),)),
    _function("sin", lambda f, y, x: (f("cos", x),), _within(-1, 1), makes_nan=_has_infinity),
    _function("cos", lambda f, y, x: (f("mul", f("sin", x), -1.0),), _within(-1, 1), makes_nan=_has_infinity),
]  # fmt: skip
OPS = {row.name: row for row in _ROWS}
