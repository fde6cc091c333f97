"""Powers of two by multiply-adds, to take load off the special-function units."""

import triton
import triton.language as tl

# Adding it rounds x to a whole number n, and leaves n + 127, the exponent field of 2^n, in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23 + 127)


@triton.jit
def cubic_exp2(x: tl.tensor) -> tl.tensor:
    """Within 1.1e-4 of 2^x, which is below float16's rounding. It is exact for whole numbers, -inf, inf and NaN."""
    x = tl.minimum(tl.maximum(x, -127.0, tl.PropagateNan.ALL), 128.0, tl.PropagateNan.ALL)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    # The least relative error from -1/2 to 1/2, among the cubics that are one at zero.
    cubic = ((0.05500896 * fraction + 0.24221103) * fraction + 0.69328296) * fraction + 1.0
    return cubic * (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


@triton.jit
def partly_by_cubic(exponents: tl.tensor) -> tl.tensor:
    """The cubic takes eight columns in every 32.

    In each layout of a matmul's result, a register holds the same such column in all threads. So the choice is made at
    compile time, and only one side is computed.
    """
    column = tl.arange(0, exponents.shape[1])[None, :]
    return tl.where(column & 24 == 0, cubic_exp2(exponents), tl.exp2(exponents))
