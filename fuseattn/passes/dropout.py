"""Dropout with no stored mask.

torch's generator draws an odd 32-bit number for each row and each column. Their product, which wraps, is uniform and
pairwise independent, and an element is kept where it reaches a threshold.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..ir.build import apply, where
from ..ir.expr import Expr
from .index import Index
from .pointwise import Unsupported
from .trace import Value
from .views import broadcast

if TYPE_CHECKING:
    from .emit import Emitter
    from .lift import Lifter

DROPOUT, DRAW = "native_dropout", "draw"
_HALF_RANGE = 2**31


def out_of_place(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout` for the probe. In place, it would be traced as arithmetic on a matrix of noise."""
    return input.copy_(F.dropout(input, p)) if inplace and training else F.dropout(input, p, training, inplace)


def lift(lifter: Lifter, value: Value, index: Index) -> Expr:
    source, rate = lifter.lift(value.inputs[0], index), lifter.argument(value.named["p"], ())
    if value.named["train"] is False:
        return source
    if not rate.is_const or not 0 <= rate.value <= 1:
        raise Unsupported
    rows, columns = (lifter.loaded(table, broadcast(index, table)) for table in value.draws)
    kept = apply("le", round((2 * rate.value - 1) * _HALF_RANGE), apply("wrapping_mul", rows, columns))
    return apply("mul", source, where(kept, 1 / (1 - rate.value) if rate.value < 1 else 0.0, 0.0))


def mask_is_read(dropped: Value) -> bool:
    return any(other.step is dropped.step and other.part == 1 for other in dropped.inputs[0].live_users())


def emit_draw(emit: Emitter, table: Value) -> fx.Node:
    shape, device = emit.shape(table.shape), table.fake.device
    drawn = emit.call(torch.ops.aten.randint.low, -_HALF_RANGE, _HALF_RANGE, shape, dtype=torch.int64, device=device)
    return emit.call(torch.ops.aten.to.dtype, emit.call(torch.ops.aten.bitwise_or.Scalar, drawn, 1), torch.int32)
