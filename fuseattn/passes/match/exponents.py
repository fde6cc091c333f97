"""The exponent of a softmax that is written out, as a score plus a shift that is the same for all keys of a row."""

from __future__ import annotations

import math

import torch

from ...ir.build import apply, is_moderate, rewrite
from ...ir.dtypes import DType
from ...ir.expr import Expr, const
from ...ir.primitives import MatchOp
from ...ir.recursion import recursive
from ...ir.table import STOP_GRADIENT
from ..index.reductions import MATMULS, key_max
from ..trace import refusal
from ..trace.values import Value

_LARGEST = torch.finfo(torch.float32).max


@recursive
def split_exponent(exponent: Expr) -> tuple[Expr, Expr]:
    """`(score, key_max(exponent))`, where the exponent is the score plus a shift made of the row's reductions."""
    if not exponent.has_reduction:
        return exponent, key_max(exponent)
    keyed = [n for n, arg in enumerate(exponent.args) if "key" in arg.reads]
    if (exponent.op == "add" and len(keyed) == 1) or (exponent.op == "sub" and keyed == [0]):
        score, row_max = split_exponent(exponent.args[keyed[0]])
        return score, apply(exponent.op, *(row_max if "key" in arg.reads else arg for arg in exponent.args))
    if exponent.op == "cast":
        return split_exponent(exponent.args[0])
    if (scale := _scale_of(exponent)) and (scaled := times(exponent.args[0], scale)) is not exponent:
        return split_exponent(scaled)
    raise _depends_on_its_row()


def _depends_on_its_row() -> refusal.Refusal:
    hint = f"if that only subtracts the row's maximum, leave it to the softmax; otherwise {refusal.RUNS_AS_WRITTEN}"
    return refusal.Refusal("the scores depend on a reduction of their own row", hint)


def _scale_of(expr: Expr) -> float | None:
    """The positive number that its first argument is multiplied by, if that is all it does."""
    is_scaled = expr.op == "mul" and expr.args[1].is_const and expr.args[1].number > 0
    return expr.args[1].number if is_scaled and is_moderate(expr.args[1].number) else None


@recursive
def times(exponent: Expr, scale: float) -> Expr:
    """`exponent * scale`, with the scale moved onto the score and into its maximum."""
    if exponent.op == MatchOp.KEY_MAX:
        return key_max(times(exponent.args[0], scale))
    if exponent.op in ("add", "sub", STOP_GRADIENT) and exponent.has_reduction:
        return apply(exponent.op, *(times(arg, scale) for arg in exponent.args))
    inner = _scale_of(exponent) if "score" in exponent.reads else None
    if inner and is_moderate(inner * scale) and _is_mere_product(exponent, inner):
        return times(exponent.args[0], inner * scale)
    # Eager scales only the differences from the maximum, so there a row of `finfo.min` does not overflow.
    if "key" in exponent.reads and _may_overflow(exponent, scale):
        raise _depends_on_its_row()
    return apply("mul", exponent, scale)


def _is_mere_product(product: Expr, scale: float) -> bool:
    """Whether it neither overflows nor rounds a finite mask to 16 bits, as eager would."""
    if product.dtype.is_half:
        return scale <= 1 and math.log2(scale).is_integer()
    return not _may_overflow(product.args[0], scale)


def _may_overflow(score: Expr, scale: float) -> bool:
    """Whether a finite mask or bias may, once it is scaled."""

    def small_as_zero(expr: Expr) -> Expr | None:
        is_small = expr is const(-math.inf) or (expr.op == "load" and expr.dtype is DType.FLOAT16)
        return const(0.0) if is_small else None

    if scale <= 1 or score.has_reduction:  # `times` asks again about each part
        return False
    return not max(map(abs, offset_of(rewrite(score, small_as_zero)).bounds)) * scale < _LARGEST


def offset_of(score: Expr) -> Expr:
    """What it adds to the dot products."""

    def without_products(expr: Expr) -> Expr | None:
        is_loaded_product = expr.op == "load" and expr.value_as(Value).name in MATMULS
        return const(0.0) if expr.op == MatchOp.PRODUCT or is_loaded_product else None

    return rewrite(score, without_products)
