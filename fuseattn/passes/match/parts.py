"""One softmax over several sources of keys, whose scores are joined and whose weights are split again.

Each part is matched as a softmax of its own, which also gives its row maximum and sum. `rewrite/merge.py` joins them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.build import apply, where
from ...ir.expr import ROW_SUM, Expr, const, walk
from ..index.builder import ExprBuilder
from ..index.maps import ZERO
from ..index.reductions import SOFTMAXES, reduced_axis
from ..index.strided import View, view_of
from ..index.views import replaced
from ..trace import refusal
from ..trace.sizes import Sizes, product
from ..trace.values import Size, Value

_INVERSE = where(apply("eq", ROW_SUM, 0.0), 0.0, apply("div", 1.0, ROW_SUM))


@dataclass(frozen=True)
class Part:
    rows: View  # of the softmax, with one position along its keys
    start: Size  # of its keys, along that axis
    keys: Size


def may_be_joined(normalisers: Sequence[Value]) -> bool:
    return len(normalisers) == 1 and normalisers[0].name in SOFTMAXES


def part_of(builder: ExprBuilder, softmax: Value, factor: Expr) -> Part:
    """`factor` takes the part's exponentials to its weights. Only a constant may follow the softmax."""
    axis, index = reduced_axis(softmax), builder.softmax_index
    assert axis is not None
    is_linear = all(x.op == "mul" or x.is_const or x is _INVERSE for x in walk(factor, closed={_INVERSE}))
    if not is_linear or factor is const(0.0):
        raise refusal.weights_changed()
    rows = view_of(builder.indexer, softmax, replaced(index, axis, ZERO))
    count = product(replaced(softmax.shape, axis))  # type: ignore[arg-type]
    if rows is None or not builder.indexer.sizes.equal(product(x.size for x in rows.variables), count):
        raise refusal.irregular_layout(softmax)
    return Part(rows, index[axis].offset, product(variable.size for variable in builder.key.variables))


def check_whole(parts: Sequence[Part], sizes: Sizes) -> None:
    """They must cover the softmax's keys once."""
    softmax, end = parts[0].rows.value, 0
    for part in sorted(parts, key=lambda part: sizes.example(part.start)):
        if not sizes.equal(part.start, end):
            raise refusal.other_columns(softmax)
        end += part.keys
    if not sizes.equal(end, softmax.shape[softmax.named["dim"]]):
        raise refusal.other_columns(softmax)
