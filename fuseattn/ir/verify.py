"""Checks that an expression is well typed, and holds only the ops of its stage."""

from __future__ import annotations

from collections.abc import Sequence

from .dtypes import DType
from .expr import Expr, walk
from .primitives import Primitive, Stage, primitive
from .table import OPS, Op


class MalformedIR(ValueError):
    """A fault in the code that built the expression, never in the user's program."""


def verify(stage: Stage, *roots: Expr) -> None:
    for expr in walk(*roots):
        if fault := _fault_in(expr, stage):
            raise MalformedIR(f"at stage {stage.name}, {expr.op} {fault}")


def is_well_typed(stage: Stage, op: str, dtype: DType, args: Sequence[Expr]) -> bool:
    """Whether the stage has this op, and it gives this type from these arguments."""
    if dtype.is_byte and op != "load":
        return False
    kinds = "".join(arg.dtype.kind for arg in args)
    if op in OPS:
        return _fits_elementwise(OPS[op], dtype, kinds)
    row = primitive(op, stage)
    return row is not None and _fits_primitive(row, dtype, kinds)


def _fault_in(expr: Expr, stage: Stage) -> str | None:
    row = primitive(expr.op, stage)
    if row is None and expr.op not in OPS:
        return "is not allowed"
    if not is_well_typed(stage, expr.op, expr.dtype, expr.args):
        return f"cannot give {expr.dtype.value} from ({', '.join(arg.dtype.value for arg in expr.args)})"
    if not isinstance(expr.value, row.payload if row else type(None)):
        return f"cannot carry a payload of type {type(expr.value).__name__}"
    return None


def _fits_elementwise(row: Op, dtype: DType, kinds: str) -> bool:
    # Every "n" of one op stands for the same kind of number.
    if kinds not in (row.takes.replace("n", number) for number in "fi"):
        return False
    if row.name == "cast":
        return dtype is not DType.BOOL
    return dtype.kind == ("b" if row.predicate else kinds[-1])


def _fits_primitive(row: Primitive, dtype: DType, kinds: str) -> bool:
    takes = row.takes * len(kinds) if row.variadic else row.takes
    accepted = len(kinds) == len(takes) and all(kind in allowed for kind, allowed in zip(kinds, takes, strict=True))
    return accepted and dtype.kind in row.gives
