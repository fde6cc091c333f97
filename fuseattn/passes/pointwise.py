"""ATen's elementwise operators in the expression language, with eager's promotion and rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..ir.build import all_of, any_of, apply, cast, negate, where
from ..ir.derivatives import takes_gradients
from ..ir.dtypes import FROM_TORCH, DType
from ..ir.expr import Expr, const, walk
from ..ir.table import LARGER, OPS, SMALLER
from .torch_private import outside_modes
from .trace import Value

Lift = Callable[[Any], Expr]  # of a tensor or scalar argument
_LARGE = 1000.0
_SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Unsupported(Exception):
    """An operator, or this use of it, has no expression."""


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype in _SMALL_INTEGERS:
        return DType.INT32
    if dtype not in FROM_TORCH:
        raise Unsupported
    return FROM_TORCH[dtype]


def is_pointwise(value: Value) -> bool:
    return value.op is not None and (value.name in _RULES or value.name in OPS)


def translate(value: Value, lift: Lift) -> Expr:
    return converted(_Operation(value, lift).result(), value.dtype)


def converted(expr: Expr, dtype: torch.dtype) -> Expr:
    """A cast. On the way from the dot product, it rounds only where that decides what a mask does."""
    target = dtype_of(dtype)
    if dtype in _SMALL_INTEGERS and expr.dtype is not DType.BOOL:
        limits = torch.iinfo(dtype)
        if expr.bounds[0] < limits.min or expr.bounds[1] > limits.max:
            raise Unsupported
    if "score" in expr.reads and expr.dtype.is_float and target.is_float:
        return expr
    return cast(expr, target)


def _may_mask(expr: Expr) -> bool:
    return "score" not in expr.reads and expr.dtype.is_float and max(map(abs, expr.bounds)) > _LARGE


def _holds_finite_mask(score: Expr) -> bool:
    masks = (x for x in walk(score) if _may_mask(x) and x.bounds[1] != -math.inf)
    return "score" in score.reads and "normalised" not in score.reads and any(masks)


class _Operation:
    def __init__(self, value: Value, lift: Lift) -> None:
        self.value, self.named, self._lift = value, value.named, lift
        self.torch_dtype = self._compute_dtype()
        self.dtype = dtype_of(self.torch_dtype)
        if not self.dtype.is_float and any(source.dtype == torch.float64 for source in value.inputs):
            raise Unsupported  # a float64 is loaded as a float32, which may give another integer

    def _compute_dtype(self) -> torch.dtype:
        operands: list[Any] = [x.fake if isinstance(x, Value) else x for x in self.value.args[:2]]
        in_place = self.value in self.value.memory.writes and self.value.name in ("add", "sub", "mul", "div")
        if self.value.name in _COMPARISONS or (in_place and isinstance(self.value.args[1], Value)):
            stand_ins: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
            return torch.result_type(*(stand_ins.get(type(x), x) for x in operands))
        return operands[0].dtype if self.value.name.startswith("is") else self.value.dtype

    def result(self) -> Expr:
        name = self.value.name
        if name in _RULES:
            return _RULES[name](self)
        return self.apply(name, *(self.operand(x) for x in self.value.args[: len(OPS[name].takes)]))

    def raw(self, name: str) -> Expr:
        return self._lift(self.named[name])

    def operand(self, argument: Any, exact: bool = False) -> Expr:
        """An argument in the type of the computation. With `exact`, a scalar keeps float32's precision."""
        expr = self._lift(argument)
        if exact and self.dtype.is_float and self._is_scalar(argument):
            return cast(expr, DType.FLOAT32)
        if isinstance(argument, Value) and argument.dtype == self.torch_dtype:
            return expr
        return converted(expr, self.torch_dtype)

    def _is_scalar(self, argument: Any) -> bool:
        """Eager passes a second factor on the host to its kernel as a number, even if it is a tensor."""
        if not isinstance(argument, Value):
            return True
        on_host = not argument.shape and argument.fake.device.type == "cpu"
        return on_host and self.value.name in ("mul", "div") and argument is self.value.args[1]

    def __getitem__(self, name: str) -> Expr:
        return self.operand(self.named[name], exact=self.value.name in ("add", "sub", "rsub", "mul", "div"))

    def number(self, number: float) -> Expr:
        return const(number, DType.FLOAT32 if self.dtype.is_float else self.dtype)

    def apply(self, name: str, *args: Expr) -> Expr:
        if self.dtype is DType.BOOL and name in _ON_BOOLEANS:
            return apply(_ON_BOOLEANS[name], *args)
        if self.dtype is DType.BOOL and not name.startswith("logical"):
            args = tuple(cast(arg, DType.INT64) for arg in args)
        wanted = set(OPS[name].takes)
        if (wanted == {"i"} and self.dtype.is_float) or (wanted == {"f"} and not self.dtype.is_float):
            raise Unsupported
        dtype = self.dtype if self.dtype.is_float else None
        # finfo.min absorbs a float16 score only by rounding. Wider exponents absorb it in float32 as well.
        adds_mask = name in ("add", "sub") and any(map(_may_mask, args))
        absorbs = dtype is DType.FLOAT16 and (adds_mask or any(map(_holds_finite_mask, args)))
        if any("score" in arg.reads for arg in args) and not absorbs:
            dtype = DType.FLOAT32
        return apply(name, *args, dtype=dtype)


_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("mul", "minimum", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
}


def _sum(op: _Operation) -> Expr:
    left, right = (op["other"], op["self"]) if op.value.name == "rsub" else (op["self"], op["other"])
    if op.dtype is not DType.BOOL:
        right = apply("mul", right, op["alpha"])
    return op.apply("add" if op.value.name == "add" else "sub", left, right)


def _divide(op: _Operation) -> Expr:
    mode = "floor" if op.value.name == "floor_divide" else op.named.get("rounding_mode")
    top, bottom = op["self"], op["other"]
    if mode is None:
        return op.apply("div", top, bottom)
    if mode == "trunc" and min(top.bounds[0], bottom.bounds[0]) < 0:
        magnitude = op.apply("floor_divide", _abs(top), _abs(bottom))
        return apply("mul", apply("mul", _sign(top), _sign(bottom)), magnitude)
    return op.apply("floor_divide", top, bottom)


def _abs(x: Expr) -> Expr:
    return apply("abs", x)


def _sign(x: Expr) -> Expr:
    zero, one, minus_one = (const(n, x.dtype) for n in (0, 1, -1))
    return where(apply("lt", zero, x), one, where(apply("lt", x, zero), minus_one, zero))


def _compare(op: _Operation) -> Expr:
    left, right, name = op["self"], op["other"], op.value.name
    if name in ("gt", "ge"):
        return op.apply("lt" if name == "gt" else "le", right, left)
    return negate(op.apply("eq", left, right)) if name == "ne" else op.apply(name, left, right)


def _logical(op: _Operation) -> Expr:
    return apply(op.value.name, *(cast(op.raw(name), DType.BOOL) for name in ("self", "other") if name in op.named))


def _clamp(op: _Operation) -> Expr:
    result = op["self"]
    for name in ("min", "min_val", "max", "max_val"):
        if (limit := op.named.get(name)) is not None:
            tie = 0.0 if op.value.name == "hardtanh" else _gradient_at_a_clamp(isinstance(limit, Value))
            result = _limited(op, LARGER if name.startswith("min") else SMALLER, tie, result, op[name])
    return result


@functools.cache
def _gradient_at_a_clamp(by_tensor: bool) -> float:
    """It differs between releases of torch."""
    with outside_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        clamped = x.clamp(min=x.detach()) if by_tensor else x.clamp(min=0)
        return torch.autograd.grad(clamped, x)[0].item()


def _limited(op: _Operation, functions: dict[float, str], tie: float, x: Expr, limit: Expr) -> Expr:
    return op.apply(functions[tie if takes_gradients(x) or takes_gradients(limit) else 0.5], x, limit)


def _power(op: _Operation) -> Expr:
    base, exponent = op["self"], op["exponent"]
    if exponent.is_const and exponent.value in (1, 2, 3):
        return functools.reduce(functools.partial(op.apply, "mul"), [base] * int(exponent.value))
    if exponent.is_const and abs(exponent.value) == 0.5:
        return op.apply("sqrt" if exponent.value > 0 else "rsqrt", base)
    return op.apply("pow", base, exponent)


def _extreme(op: _Operation) -> Expr:
    if "other" not in op.named:
        raise Unsupported
    return op.apply("maximum" if op.value.name == "max" else "minimum", op["self"], op["other"])


def _equals(op: _Operation, *numbers: float) -> Expr:
    return any_of(*(apply("eq", op["self"], number) for number in numbers if op.dtype.is_float))


def _is_nan(op: _Operation) -> Expr:
    return negate(op.apply("eq", op["self"], op["self"]))


def _nan_to_num(op: _Operation) -> Expr:
    x = op["self"]
    if not op.dtype.is_float:
        return x
    limits = torch.finfo(op.torch_dtype)
    for name, number, default in (("posinf", math.inf, limits.max), ("neginf", -math.inf, limits.min)):
        if op["self"].bounds[0] <= number <= op["self"].bounds[1] and "normalised" not in x.reads:
            x = where(_equals(op, number), const(default if op.named[name] is None else op.named[name], op.dtype), x)
    return where(_is_nan(op), const(op.named["nan"] or 0.0, op.dtype), x)


def _softplus(x: Expr) -> Expr:
    return apply("add", apply("maximum", x, 0.0), apply("log1p", apply("exp", apply("mul", _abs(x), -1.0))))


def _scaled_softplus(op: _Operation) -> Expr:
    scaled = apply("mul", op["self"], float(op.named["beta"]))
    smooth = apply("div", _softplus(scaled), float(op.named["beta"]))
    return where(apply("lt", float(op.named["threshold"]), scaled), op["self"], smooth)


def _log_sigmoid(op: _Operation) -> Expr:
    if op.value.part:
        raise Unsupported
    return apply("mul", _softplus(apply("mul", op["self"], -1.0)), -1.0)


def _to_copy(op: _Operation) -> Expr:
    expr, source = op["self"], op.value.inputs[0]
    if source.fake.device != op.value.fake.device and "load" in expr.reads:
        raise Unsupported
    # A float32 mask's finfo.min becomes -inf in 16 bits.
    narrows = op.dtype.is_half and source.dtype != op.value.dtype
    return cast(expr, op.dtype) if narrows and _holds_finite_mask(expr) else expr


def _shift(op: _Operation) -> Expr:
    bits = op["other"]
    if not bits.is_const or not 0 <= bits.value < 31:
        raise Unsupported
    leftwards = op.value.name in ("__lshift__", "bitwise_left_shift")
    return op.apply("mul" if leftwards else "floor_divide", op["self"], const(2**bits.value))


def _round(op: _Operation) -> Expr:
    if op.named.get("decimals"):
        raise Unsupported
    return op.apply("round", op["self"])


def _add_product(op: _Operation) -> Expr:
    return op.apply("add", op["self"], apply("mul", apply("mul", op["tensor1"], op["tensor2"]), op["value"]))


def _leaky_relu(op: _Operation) -> Expr:
    x = op["self"]
    return where(apply("lt", 0.0, x), x, op.apply("mul", x, const(float(op.named["negative_slope"]))))


_RULES: dict[str, Callable[[_Operation], Expr]] = {
    **dict.fromkeys(("add", "sub", "rsub"), _sum),
    **dict.fromkeys(("div", "floor_divide"), _divide),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor", "logical_not"), _logical),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "hardtanh"), _clamp),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("sign", "sgn"), lambda op: _sign(op["self"])),
    **dict.fromkeys(("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift"), _shift),
    "mul": lambda op: op.apply("mul", op["self"], op["other"]),
    "neg": lambda op: op.apply("mul", op["self"], op.number(-1)),
    "reciprocal": lambda op: op.apply("div", op.number(1), op["self"]),
    "fmod": lambda op: apply("mul", _sign(op["self"]), op.apply("remainder", _abs(op["self"]), _abs(op["other"]))),
    "pow": _power,
    "round": _round,
    "trunc": lambda op: apply("mul", _sign(op["self"]), op.apply("floor", _abs(op["self"]))),
    "bitwise_not": lambda op: negate(op["self"]) if op.dtype is DType.BOOL else apply("sub", -1, op["self"]),
    "where": lambda op: where(cast(op.raw("condition"), DType.BOOL), op["self"], op["other"]),
    "masked_fill": lambda op: where(cast(op.raw("mask"), DType.BOOL), op["value"], op["self"]),
    "addcmul": _add_product,
    "lerp": lambda op: op.apply("add", op["self"], apply("mul", apply("sub", op["end"], op["self"]), op["weight"])),
    "relu": lambda op: _limited(op, LARGER, 0.0, op["self"], op.number(0)),
    "leaky_relu": _leaky_relu,
    "silu": lambda op: op.apply("mul", op["self"], apply("sigmoid", op["self"])),
    "softplus": _scaled_softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "isnan": _is_nan,
    "isinf": lambda op: _equals(op, math.inf, -math.inf),
    "isposinf": lambda op: _equals(op, math.inf),
    "isneginf": lambda op: _equals(op, -math.inf),
    "isfinite": lambda op: all_of(negate(_is_nan(op)), negate(_equals(op, math.inf, -math.inf))),
    "nan_to_num": _nan_to_num,
    "_to_copy": _to_copy,
    "copy": lambda op: op["src"],
}
