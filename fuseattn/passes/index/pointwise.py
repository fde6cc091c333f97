"""ATen's elementwise operators in the expression language, with eager's promotion and rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...ir.analysis.rounding import SUMS
from ...ir.build import all_of, any_of, apply, cast, negate, rewrite, where
from ...ir.derivatives import takes_gradients
from ...ir.dtypes import FROM_TORCH, DType
from ...ir.expr import TRUE, Expr, const, walk
from ...ir.table import LARGER, OPS, SMALLER
from ...torch_private.operators import outside_modes
from ...torch_private.sizes import guard_scalar
from ..trace.values import Value

BuildArgument = Callable[[Any], Expr]  # of a tensor or scalar argument
_LARGE = 1000.0
_SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ASSIGNMENTS = ("masked_fill", "copy")  # in place, every other operator computes in its promoted type


class Unsupported(Exception):
    """An operator, or this use of it, has no expression. This declines no site: the value may be loaded instead."""


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype in _SMALL_INTEGERS:
        return DType.INT32
    if dtype not in FROM_TORCH:
        raise Unsupported
    return FROM_TORCH[dtype]


def is_pointwise(value: Value) -> bool:
    return value.op is not None and (value.name in _RULES or value.name in OPS)


def translate(value: Value, build: BuildArgument) -> Expr:
    return converted(_Operation(value, build).result(), value.dtype)


def converted(expr: Expr, dtype: torch.dtype) -> Expr:
    """A cast. One between float types is dropped if it reads the dot product, since scores stay in float32."""
    target = dtype_of(dtype)
    if dtype in _SMALL_INTEGERS and expr.dtype is not DType.BOOL:
        limits = torch.iinfo(dtype)
        if expr.may_be_nan or expr.bounds[0] < limits.min or expr.bounds[1] > limits.max:
            raise Unsupported
    if "score" in expr.reads and expr.dtype.is_float and target.is_float:
        return expr
    return cast(expr, target)


def _may_mask(expr: Expr) -> bool:
    return "score" not in expr.reads and expr.dtype.is_float and max(map(abs, expr.bounds)) > _LARGE


def _holds_finite_mask(score: Expr) -> bool:
    masks = (x for x in walk(score) if _may_mask(x) and x.bounds[1] != -math.inf)
    return "score" in score.reads and not score.has_reduction and any(masks)


class _Operation:
    def __init__(self, value: Value, build: BuildArgument) -> None:
        self.value, self.named, self._build = value, value.named, build
        self.on_cpu = value.fake.device.type == "cpu"
        self.torch_dtype = self._compute_dtype()
        self.dtype = dtype_of(self.torch_dtype)
        if not self.dtype.is_float and any(source.dtype == torch.float64 for source in value.inputs):
            raise Unsupported  # a float64 is loaded as a float32, which may give another integer

    def _compute_dtype(self) -> torch.dtype:
        operands: list[Any] = [x.fake if isinstance(x, Value) else x for x in self.value.args[:2]]
        if self.value.name in _COMPARISONS:
            stand_ins: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
            return torch.result_type(*(stand_ins.get(type(x), x) for x in operands))
        if self.value in self.value.memory.writes and self.value.name not in _ASSIGNMENTS:
            dtypes = (torch.result_type(operands[0], source.fake) for source in self.value.inputs)
            return functools.reduce(torch.promote_types, dtypes)
        return operands[0].dtype if self.value.name.startswith("is") else self.value.dtype

    def result(self) -> Expr:
        name = self.value.name
        if name in _RULES:
            return _RULES[name](self)
        return self.apply(name, *(self.operand(x) for x in self.value.args[: len(OPS[name].takes)]))

    def raw(self, name: str) -> Expr:
        return self._build(self.named[name])

    def operand(self, argument: Any) -> Expr:
        """An argument in the type of the computation."""
        expr = self._build(argument)
        if isinstance(argument, Value) and argument.dtype == self.torch_dtype:
            return expr
        return converted(expr, self.torch_dtype)

    def is_number(self, name: str) -> bool:
        """A 0-d CPU tensor counts, since eager passes that to its kernel as a scalar."""
        argument = self.named[name]
        return not isinstance(argument, Value) or (not argument.shape and argument.fake.device.type == "cpu")

    def _keeps_float32(self, name: str) -> bool:
        """Whether eager's 16-bit kernel takes this argument in float32, and not rounded to its own type."""
        if (self.value.name, name) in (("addcmul", "value"), ("lerp", "weight")):
            return not isinstance(self.named[name], Value)
        if self.on_cpu:
            is_single = self.is_number(name) or not set(self.named[name].shape) - {1}
            return is_single and self.value.name in ("mul", "div") and name == "other"
        return self.is_number(name) and self.value.name in ("add", "sub", "rsub", "mul", "div")

    def __getitem__(self, name: str) -> Expr:
        if self.dtype.is_float and self._keeps_float32(name):
            return cast(self.raw(name), DType.FLOAT32)
        return self.operand(self.named[name])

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
        # `score + finfo.min` must round to `finfo.min`, as in eager. For float16's, that needs float16's rounding.
        adds_mask = name in ("add", "sub") and any(map(_may_mask, args))
        absorbs = dtype is DType.FLOAT16 and (adds_mask or any(map(_holds_finite_mask, args)))
        if self.dtype.is_float and any("score" in arg.reads for arg in args) and not absorbs:
            dtype = DType.FLOAT32
        return apply(name, *args, dtype=dtype)

    def multiply_add(self, left: Expr, right: Expr, addend: Expr) -> Expr:
        """An fma, as in eager. What reads a sum is inexact anyway, and the analyses prefer the plain form."""
        if self.dtype.is_float and not any(x.reads & SUMS for x in (left, right, addend)):
            return self.apply("fma", left, right, addend)
        return self.apply("add", addend, apply("logical_and" if self.dtype is DType.BOOL else "mul", left, right))


_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("mul", "minimum", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
}


def _sum(op: _Operation) -> Expr:
    left, right = (op["other"], op["self"]) if op.value.name == "rsub" else (op["self"], op["other"])
    alpha, name = op["alpha"], "add" if op.value.name == "add" else "sub"
    if alpha.is_const and alpha.number == 1:
        return op.apply(name, left, right)
    if name == "sub" and (left.reads | right.reads) & SUMS:
        return op.apply(name, left, apply("mul", right, alpha))
    return op.multiply_add(right, alpha if name == "add" else apply("mul", alpha, op.number(-1)), left)


def _divide(op: _Operation) -> Expr:
    mode = "floor" if op.value.name == "floor_divide" else op.named.get("rounding_mode")
    top, bottom = op["self"], op["other"]
    if mode is None:
        return _quotient(op, top, bottom)
    floored = op.apply("floor_divide", top, bottom)
    return apply("add", floored, cast(_truncates_upwards(top, bottom), DType.INT64)) if mode == "trunc" else floored


def _quotient(op: _Operation, top: Expr, bottom: Expr) -> Expr:
    """On a GPU, eager multiplies by the reciprocal of a number, which it takes in float64."""
    if op.on_cpu or (top.reads | bottom.reads) & SUMS:
        return op.apply("div", top, bottom)
    if not op.is_number("other"):
        return op.apply("div_rn", top, bottom)
    number = op.named["other"]
    if isinstance(number, Value) and number.name == "constant" and number.args:
        number = number.args[0]
    number = guard_scalar(number) if isinstance(number, torch.SymFloat) else number
    is_plain = isinstance(number, (int, float)) and number != 0
    return op.apply("mul", top, const(1 / number) if is_plain else apply("div", 1.0, bottom))


def _truncates_upwards(top: Expr, bottom: Expr) -> Expr:
    is_negative = apply("logical_xor", apply("lt", top, 0), apply("lt", bottom, 0))
    return all_of(is_negative, negate(apply("eq", apply("remainder", top, bottom), 0)))


def _fmod(op: _Operation) -> Expr:
    top, bottom = op["self"], op["other"]
    return apply("sub", op.apply("remainder", top, bottom), where(_truncates_upwards(top, bottom), bottom, 0))


def _abs(x: Expr) -> Expr:
    return apply("abs", x)


def _sign(x: Expr) -> Expr:
    if x.dtype is DType.BOOL:
        return x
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
    """The gradient where the input equals the limit, which differs between releases of torch."""
    with outside_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        clamped = x.clamp(min=x.detach()) if by_tensor else x.clamp(min=0)
        return torch.autograd.grad(clamped, x)[0].item()


def _limited(op: _Operation, functions: dict[float, str], tie: float, x: Expr, limit: Expr) -> Expr:
    return op.apply(functions[tie if takes_gradients(x) or takes_gradients(limit) else 0.5], x, limit)


def _power(op: _Operation) -> Expr:
    """Eager has kernels of their own for a few exponents, if they are given as numbers."""
    base, exponent = op["self"], op["exponent"]
    is_tensor = isinstance(op.named["exponent"], Value) if op.on_cpu else not op.is_number("exponent")
    is_general = is_tensor or (op.on_cpu and op.dtype is DType.FLOAT16)
    given = exponent if isinstance(op.named["exponent"], Value) else op.raw("exponent")
    number = given.number if given.is_const else None
    if is_general and op.dtype.is_float and "score" not in base.reads:
        number = None
    if number in (1, 2, 3):
        return functools.reduce(functools.partial(op.apply, "mul"), [base] * int(number))
    if number in (-1, -2) and op.dtype.is_float:
        return op.apply("div", op.number(1), base if number == -1 else op.apply("mul", base, base))
    if number in (0.5, -0.5):
        return op.apply("sqrt" if number > 0 else "rsqrt", base)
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
        if op["self"].bounds[0] <= number <= op["self"].bounds[1] and not x.has_reduction:
            x = where(_equals(op, number), const(default if op.named[name] is None else op.named[name], op.dtype), x)
    return where(_is_nan(op), const(op.named["nan"] or 0.0, op.dtype), x)


def _softplus(x: Expr) -> Expr:
    return apply("add", apply("maximum", x, 0.0), apply("log1p", apply("exp", apply("mul", _abs(x), -1.0))))


def _scaled_softplus(op: _Operation) -> Expr:
    scaled = apply("mul", op["self"], float(op.named["beta"]))
    smooth = apply("div", _softplus(scaled), float(op.named["beta"]))
    return where(apply("lt", float(op.named["threshold"]), scaled), op["self"], smooth)


def _elu(op: _Operation) -> Expr:
    alpha, scale, input_scale = (float(op.named[name]) for name in ("alpha", "scale", "input_scale"))
    below = apply("mul", apply("expm1", apply("mul", op["self"], input_scale)), alpha * scale)
    return where(apply("le", op["self"], 0.0), below, apply("mul", op["self"], scale))


def _log_sigmoid(op: _Operation) -> Expr:
    if op.value.part:
        raise Unsupported
    return apply("mul", _softplus(apply("mul", op["self"], -1.0)), -1.0)


def _to_copy(op: _Operation) -> Expr:
    expr, source = op["self"], op.value.inputs[0]
    if source.fake.device != op.value.fake.device:
        if "load" in expr.reads:
            raise Unsupported
        expr = _as_the_cpu_divides(expr) if source.fake.device.type == "cpu" else expr
    # A float32 mask's finfo.min becomes -inf in 16 bits.
    narrows = op.dtype.is_half and source.dtype != op.value.dtype
    return cast(expr, op.dtype) if narrows and _holds_finite_mask(expr) else expr


def _as_the_cpu_divides(root: Expr) -> Expr:
    done: dict[Expr, Expr] = {}

    def divided(expr: Expr) -> Expr | None:
        return apply("div_rn", *(done[arg] for arg in expr.args), dtype=expr.dtype) if expr.op == "div" else None

    return rewrite(root, divided, done)


def _shift(op: _Operation) -> Expr:
    bits = op["other"]
    if not bits.is_const or not 0 <= bits.number < 31:
        raise Unsupported
    leftwards = op.value.name in ("__lshift__", "bitwise_left_shift")
    return op.apply("mul" if leftwards else "floor_divide", op["self"], const(2**bits.number))


def _round(op: _Operation) -> Expr:
    if op.named.get("decimals"):
        raise Unsupported
    return op.apply("round", op["self"])


def _add_product(op: _Operation) -> Expr:
    first, second, scale = op["tensor1"], op["tensor2"], op["value"]
    if op.on_cpu or (scale.is_const and scale.number == 1):
        return op.multiply_add(apply("mul", first, scale), second, op["self"])
    return op.multiply_add(apply("mul", first, second), scale, op["self"])


def _lerp(op: _Operation) -> Expr:
    """From the nearer end, so that a weight of one gives `end` however large `self` is."""
    start, end, weight = op["self"], op["end"], op["weight"]
    mixes_weights = start.has_reduction or end.has_reduction  # the matcher needs a plain sum of softmaxes
    is_small = TRUE if mixes_weights else apply("lt", _abs(weight), 0.5)
    step = where(is_small, weight, apply("sub", weight, 1.0))
    return op.multiply_add(apply("sub", end, start), step, where(is_small, start, end))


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
    "fmod": _fmod,
    "pow": _power,
    "round": _round,
    "trunc": lambda op: apply("mul", _sign(op["self"]), op.apply("floor", _abs(op["self"]))),
    "bitwise_not": lambda op: negate(op["self"]) if op.dtype is DType.BOOL else apply("sub", -1, op["self"]),
    "where": lambda op: where(cast(op.raw("condition"), DType.BOOL), op["self"], op["other"]),
    "masked_fill": lambda op: where(cast(op.raw("mask"), DType.BOOL), op["value"], op["self"]),
    "addcmul": _add_product,
    "lerp": _lerp,
    "relu": lambda op: _limited(op, LARGER, 0.0, op["self"], op.number(0)),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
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
