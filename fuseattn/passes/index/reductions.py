"""Softmaxes and other reductions over the keys, as expressions.

All are built from three ops of `MatchOp`: `key_max(x)`, `key_sum(x)` and `shifted_exp(x) = exp(x - key_max(x))`.
"""

from __future__ import annotations

import functools
import math

from ...ir.build import apply, negate, where
from ...ir.dtypes import DType
from ...ir.expr import Expr, const, node
from ...ir.primitives import MatchOp
from ..trace import refusal
from ..trace.sizes import plain, product
from ..trace.values import Value
from .maps import ZERO, Index, variables_in
from .pointwise import Unsupported
from .protocol import Builder
from .views import replaced

MATMULS = ("mm", "bmm", "mv")
SOFTMAXES = ("_softmax", "_safe_softmax")
_WHOLE_ROW = (*SOFTMAXES, "_log_softmax")
_MAX_EXTRA_COLUMNS = 16


def is_reduction(value: Value) -> bool:
    if value.name == "max":
        return "other" not in value.named
    return value.name in (*_WHOLE_ROW, "amax", "sum", "logsumexp", "any", "all")


def reduced_axis(value: Value) -> int | None:
    """None unless the value is a reduction's first result, over exactly one axis."""
    axes = value.named.get("dim")
    axes = [axes] if isinstance(axes, int) else axes
    if not axes or len(axes) != 1 or value.part or not value.inputs[0].shape:
        return None
    return axes[0] % len(value.inputs[0].shape)


def key_max(x: Expr) -> Expr:
    return node(MatchOp.KEY_MAX, DType.FLOAT32, [x])


def key_sum(x: Expr) -> Expr:
    return node(MatchOp.KEY_SUM, DType.FLOAT32, [x])


def shifted_exp(x: Expr) -> Expr:
    return node(MatchOp.SHIFTED_EXP, DType.FLOAT32, [x])


def _max_with(keyed: Expr, extras: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, "maximum"), extras, key_max(keyed))


def _sum_with(keyed: Expr, extras: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, "add"), extras, key_sum(keyed))


def build_reduction(builder: Builder, value: Value, index: Index) -> Expr:
    """Refuses a reduction over any other axis than the keys."""
    source, axis = value.inputs[0], reduced_axis(value)
    if axis is None:
        raise Unsupported
    if len(index) < len(source.shape):
        index = (*index[:axis], ZERO, *index[axis:])
    if beside := {variable for variable in variables_in(replaced(index, axis)) if variable.is_key}:
        is_skewed = not beside.isdisjoint(variables_in(index[axis : axis + 1]))
        raise refusal.irregular_layout(value) if is_skewed else refusal.another_axis(value)
    body, extras = _row(builder, value, index, axis)
    if value.name in ("any", "all") and body.dtype is DType.BOOL and not extras:
        return _is_empty(body) if value.name == "all" else negate(_is_empty(negate(body)))
    if not body.dtype.is_float or value.name in ("any", "all"):
        raise Unsupported
    if value.name in ("amax", "max", "sum"):
        return (_sum_with if value.name == "sum" else _max_with)(body, extras)
    row_max = _max_with(body, extras)
    shift = functools.partial(_exp_below, row_max=row_max)
    weight = shift(body) if extras else shifted_exp(body)
    total = _sum_with(weight, [shift(extra) for extra in extras])
    if value.name == "logsumexp":
        return where(
            apply("eq", apply("abs", row_max), float("inf")), row_max, apply("add", row_max, apply("log", total))
        )
    if builder.build(source, index) is not body:
        raise refusal.another_axis(value)
    if value.name == "_log_softmax":
        return apply("sub", apply("sub", body, row_max), apply("log", total))
    inverse = apply("div", 1.0, total)
    zeroes_empty_rows = value.name == "_safe_softmax" or builder.is_part
    return apply("mul", weight, where(apply("eq", total, 0.0), 0.0, inverse) if zeroes_empty_rows else inverse)


def _is_empty(hidden: Expr) -> Expr:
    """`(scores == -inf).all(-1)`, as `row_max == -inf`."""
    if hidden.op != "eq" or hidden.args[1] is not const(-math.inf):
        raise Unsupported
    return apply("eq", key_max(hidden.args[0]), -math.inf)


def _exp_below(x: Expr, row_max: Expr) -> Expr:
    return apply("exp", apply("sub", x, row_max))


def _row(builder: Builder, value: Value, index: Index, axis: int) -> tuple[Expr, list[Expr]]:
    """The reduced row: an expression over the keys, and one for each further column, such as a sink."""
    source = value.inputs[0]
    keys = product(variable.size for variable in builder.key.variables)
    extra = plain(source.shape[axis] - keys)
    if value.name in _WHOLE_ROW and index[axis] + -index[axis].offset != builder.key:
        on_keys = any(variable.is_key for variable in index[axis].variables)
        raise refusal.irregular_layout() if on_keys else refusal.another_axis(value)
    if builder.is_part:
        if value.name not in SOFTMAXES:
            raise refusal.other_columns(value)
        builder.softmax_index = index
        return builder.build(source, index), []
    if not isinstance(extra, int) or not 0 <= extra <= _MAX_EXTRA_COLUMNS:
        raise refusal.other_columns(value) if value.name in _WHOLE_ROW else refusal.another_axis(value)
    for start in [index[axis].offset] if value.name in _WHOLE_ROW else dict.fromkeys((0, extra)):
        columns = [*range(start), *(keys + n for n in range(start, extra))]
        extras = [builder.build(source, replaced(index, axis, ZERO + column)) for column in columns]
        if not any("key" in column.reads for column in extras):
            builder.softmax_index = replaced(index, axis, builder.key + start)
            return builder.build(source, builder.softmax_index), extras
    raise refusal.other_columns(value)
