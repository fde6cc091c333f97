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
def aligned(number: tl.tensor, operand: Operand) -> tl.tensor:
    """The operand's stride or size of a row. Told no more, Triton would load heads of 72 element by element."""
    return number >> (3 * operand.in_eights) << (3 * operand.in_eights)


@triton.jit
def rows_of(operand: Operand, at: Head, row: tl.tensor, feature: tl.tensor) -> tl.tensor:
    """Pointers to a tile of the operand."""
    batch_stride, head_stride = aligned(operand.batch_stride, operand), aligned(operand.head_stride, operand)
    group_stride, row_stride = aligned(operand.group_stride, operand), aligned(operand.row_stride, operand)
    pointer = operand.pointer + (at.batch.to(tl.int64) * batch_stride + at.head.to(tl.int64) * head_stride)
    pointer += at.group.to(tl.int64) * group_stride + row.to(tl.int64) * row_stride
    return pointer + feature.to(tl.int64) * operand.feature_stride
