"""Prints an expression as a JAX function. Only numbers and names from `op_text.py` reach the text.

Floats are held as float32, and integers as JAX's `int`, which has 32 bits in a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.dtypes import DType
from ...ir.expr import Expr, walk
from .op_text import OP_TEXT

_ROUNDED = {
    DType.BFLOAT16: "helpers.round_bf16({})",
    DType.FLOAT16: "helpers.round_f16({})",
    DType.INT32: "jnp.int32({}).astype(int)",
}


def function_text(name: str, root: Expr, inputs: Sequence[Expr]) -> str:
    """Its argument `tile` has each leaf as an attribute, and gives the `inputs`, which cover all loads, by number."""
    numbers = {expr: n for n, expr in enumerate(inputs)}
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for expr in walk(root, closed=numbers):
        if expr.is_const:
            names[expr] = _literal(expr)
        elif not expr.args and expr not in numbers:
            names[expr] = f"tile.{'dots' if expr.op == 'score' else expr.op}"
        else:
            text = f"tile.input({numbers[expr]})" if expr in numbers else _operation(expr, names)
            names[expr] = f"v{len(lines)}"
            lines.append(f"{names[expr]} = {text}")
    result = _typed(root) if root.is_const else names[root]
    return "\n    ".join([f"def {name}(tile):", *lines, f"return {result}"]) + "\n"


def _operation(expr: Expr, names: dict[Expr, str]) -> str:
    # A Python number takes the type of the array beside it, so it needs its own only where there is none.
    is_alone = all(arg.is_const for arg in (expr.args[1:] if expr.op == "where" else expr.args))
    text = OP_TEXT[expr.op].format(*(_typed(arg) if is_alone and arg.is_const else names[arg] for arg in expr.args))
    if expr.op == "cast" and expr.dtype.kind != expr.args[0].dtype.kind:
        text = f"{text}.astype({_held_type(expr)})"
    return _ROUNDED.get(expr.dtype, "{}").format(text)


def _held_type(expr: Expr) -> str:
    return {"f": "jnp.float32", "i": "int", "b": "bool"}[expr.dtype.kind]


def _typed(constant: Expr) -> str:
    return f"jnp.asarray({_literal(constant)}, {_held_type(constant)})"


def _literal(constant: Expr) -> str:
    number = constant.number
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    return f"({number!r})" if number < 0 else repr(number)
