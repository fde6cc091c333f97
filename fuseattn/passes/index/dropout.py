"""Dropout with no stored mask.

torch's generator draws an odd 32-bit number for each row and each column. Their product, which wraps, is uniform and
pairwise independent, and an element is kept where it reaches a threshold.
"""

from __future__ import annotations

from ...ir.build import apply, where
from ...ir.expr import Expr
from ..trace.dropout import DRAW_LIMIT
from ..trace.values import Value
from .maps import Index
from .pointwise import Unsupported
from .protocol import Builder
from .views import broadcast


def build_dropout(builder: Builder, value: Value, index: Index) -> Expr:
    source, rate = builder.build(value.inputs[0], index), builder.argument(value.named["p"], ())
    if value.named["train"] is False:
        return source
    if not rate.is_const or not 0 <= rate.number <= 1:
        raise Unsupported
    rows, columns = (builder.loaded(table, broadcast(index, table)) for table in value.draws)
    dropout_mask = apply("le", round((2 * rate.number - 1) * DRAW_LIMIT), apply("wrapping_mul", rows, columns))
    return apply("mul", source, where(dropout_mask, 1 / (1 - rate.number) if rate.number < 1 else 0.0, 0.0))
