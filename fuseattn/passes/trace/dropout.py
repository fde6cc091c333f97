"""How dropout appears in the trace: as one operator, with a table of random numbers for its rows and its columns."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .values import Value

DROPOUT, DRAW = "native_dropout", "draw"
DRAW_LIMIT = 2**31  # a draw lies in [-DRAW_LIMIT, DRAW_LIMIT)


def out_of_place(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout` while tracing. In place, it would be traced as arithmetic on a matrix of noise."""
    return input.copy_(F.dropout(input, p)) if inplace and training else F.dropout(input, p, training, inplace)


def mask_is_read(dropped: Value) -> bool:
    return any(other.step is dropped.step and other.part == 1 for other in dropped.inputs[0].live_users())
