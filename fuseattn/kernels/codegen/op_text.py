"""The Triton text of each operation in `ir/table.py`.

`{0}`, `{1}` and `{2}` stand for the arguments. `math` names libdevice's accurate functions, and `helpers` the module
beside this one.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.table import LARGER, SMALLER, STOP_GRADIENT, WEIGHT


@dataclass(frozen=True)
class OpText:
    plain: str
    approximate: str = ""  # faster, and accurate enough beside half-precision scores
    exact: str = ""  # rounds floats as eager does, where `plain` may not


_DIVISION = OpText("helpers.divide({0}, {1})", approximate="{0} * (1.0 / {1})")
_FROM_LIBDEVICE = ("expm1", "log", "log2", "log10", "log1p", "erf", "atan", "sin", "cos")

OP_TEXT = {
    "add": OpText("{0} + {1}", exact="helpers.add({0}, {1})"),
    "sub": OpText("{0} - {1}", exact="helpers.subtract({0}, {1})"),
    "mul": OpText("{0} * {1}", exact="helpers.multiply({0}, {1})"),
    "fma": OpText("(math.fma({0}, {1}, {2}) if helpers.INTERPRETING else tl.fma({0}, {1}, {2}))"),
    "div": _DIVISION,
    "div_rn": _DIVISION,
    "floor_divide": OpText("helpers.floor_divide({0}, {1})"),
    "remainder": OpText("helpers.remainder({0}, {1})"),
    "wrapping_mul": OpText("tl.cast({0}, tl.int32) * tl.cast({1}, tl.int32)"),
    "abs": OpText("tl.abs({0})"),
    **dict.fromkeys(LARGER.values(), OpText("tl.maximum({0}, {1}, tl.PropagateNan.ALL)")),
    **dict.fromkeys(SMALLER.values(), OpText("tl.minimum({0}, {1}, tl.PropagateNan.ALL)")),
    "floor": OpText("helpers.floor({0})"),
    "ceil": OpText("helpers.ceil({0})"),
    "round": OpText("math.rint({0})"),
    "le": OpText("{0} <= {1}"),
    "lt": OpText("{0} < {1}"),
    "eq": OpText("{0} == {1}"),
    "logical_and": OpText("{0} & {1}"),
    "logical_or": OpText("{0} | {1}"),
    "logical_xor": OpText("{0} ^ {1}"),
    "logical_not": OpText("~{0}"),
    "bitwise_and": OpText("{0} & {1}"),
    "bitwise_or": OpText("{0} | {1}"),
    "bitwise_xor": OpText("{0} ^ {1}"),
    "where": OpText("tl.where({0}, {1}, {2})"),
    "cast": OpText("{0}"),
    **dict.fromkeys((STOP_GRADIENT, WEIGHT), OpText("{0}")),
    "pow": OpText("math.pow({0}, {1})"),
    "exp": OpText("math.exp({0})", approximate="tl.exp({0})"),
    "exp2": OpText("math.exp2({0})", approximate="tl.exp2({0})", exact="helpers.exp2({0})"),
    "sqrt": OpText("math.sqrt({0})", exact="tl.sqrt_rn({0})"),
    "rsqrt": OpText("math.rsqrt({0})", exact="helpers.rsqrt({0})"),
    "tanh": OpText("math.tanh({0})", approximate="helpers.fast_tanh({0})"),
    "sigmoid": OpText("helpers.divide(1.0, 1.0 + math.exp(-{0}))", approximate="helpers.fast_sigmoid({0})"),
    **{name: OpText(f"math.{name}({{0}})") for name in _FROM_LIBDEVICE},
}
