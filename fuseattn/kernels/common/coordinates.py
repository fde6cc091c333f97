"""Where a tile lies: its head, the lengths that bound it, and the addresses of its rows."""

import triton
import triton.language as tl

from ..codegen.captured import SIZES
from ..codegen.contract import Head
from .signature import Operand

# The sizes that `captured` begins with, as in `captured[KV_LEN]`.
Q_LEN, KV_LEN, V_DIM = (tl.constexpr(SIZES.index(size)) for size in ("queries", "keys", "features"))


@triton.jit
def head_of(number: tl.tensor, heads: tl.tensor, groups: tl.tensor) -> Head:
    """The head of Q with this number, counted over the whole batch."""
    return Head(number // groups // heads, number // groups % heads, number % groups)


@triton.jit
def kv_head(at: Head) -> Head:
    """Where K and V lie for a head of Q. Their group axis has size one."""
    return Head(at.batch, at.head, at.head * 0)


@triton.jit
def rows_of(operand: Operand, at: Head, row: tl.tensor, feature: tl.tensor) -> tl.tensor:
    """Pointers to a tile of the operand."""
    pointer = operand.pointer + (
        at.batch.to(tl.int64) * operand.batch_stride + at.head.to(tl.int64) * operand.head_stride
    )
    pointer += at.group.to(tl.int64) * operand.group_stride + row.to(tl.int64) * operand.row_stride
    return pointer + feature.to(tl.int64) * operand.feature_stride
