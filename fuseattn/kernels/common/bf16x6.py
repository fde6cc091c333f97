"""float32 matmuls on the tensor cores, in six passes over bfloat16 pieces.

An operand is `high + middle + low` exactly, and each piece is at most 2^-8 of the one before. Of the nine products of
pieces, the three that are left out come to at most 2^-23 of the whole product, and are as often negative as positive.

Triton has a precision of this name, but a transposition changes the order of its passes. The backward pass computes
K Q^T, and must find the forward pass's scores to the bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# For two elements at once. The first two pieces saturate, so an infinity ends in the third and makes no NaN.
_SPLIT = tl.constexpr(
    "{ .reg .b32 a, b, t;"
    "cvt.rn.satfinite.bf16x2.f32 $0, $4, $3;"
    "shl.b32 t, $0, 16; sub.f32 a, $3, t; and.b32 t, $0, 0xffff0000; sub.f32 b, $4, t;"
    "cvt.rn.satfinite.bf16x2.f32 $1, b, a;"
    "shl.b32 t, $1, 16; sub.f32 a, a, t; and.b32 t, $1, 0xffff0000; sub.f32 b, b, t;"
    "cvt.rn.bf16x2.f32 $2, b, a; }"
)


class Pieces(NamedTuple):
    high: tl.tensor
    middle: tl.tensor
    low: tl.tensor


@triton.jit
def split(x: tl.tensor) -> Pieces:
    """The compiler moves it out of a loop, and shares it between the matmuls of one tile."""
    pieces = tl.inline_asm_elementwise(_SPLIT, "=&r,=&r,=r,f,f", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2)
    return Pieces(*pieces)


@triton.jit
def transposed(x: Pieces) -> Pieces:
    return Pieces(tl.trans(x.high), tl.trans(x.middle), tl.trans(x.low))


@triton.jit
def product(left: Pieces, right: Pieces, total: tl.tensor, MIRRORED: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, where the total may be None. `MIRRORED` takes the passes in the transpose's order.

    The tensor cores truncate their sums. So the small passes come first, and none adds to the total.
    """
    if MIRRORED:
        part = tl.dot(left.low, right.high, tl.dot(left.high, right.low))
        part = tl.dot(left.middle, right.middle, part)
        part = tl.dot(left.middle, right.high, tl.dot(left.high, right.middle, part))
    else:
        part = tl.dot(left.high, right.low, tl.dot(left.low, right.high))
        part = tl.dot(left.middle, right.middle, part)
        part = tl.dot(left.high, right.middle, tl.dot(left.middle, right.high, part))
    part = tl.dot(left.high, right.high, part)
    return part if total is None else total + part
