"""From scores to FP8 weights, with no exponential.

The bits of an FP8 number, read as an integer, rise by eight each time that its value doubles, and nearly evenly in
between. So the bits of 448 * exp(S - tile_max) are about

    bits = round(126 + 8 * log2(e) * (S - tile_max))

which is within 3.1% RMS, where exact rounding gives 2.7%. The largest score of each row gets 126, the bits of 448. The
unevenness has its mean there, so there is no bias.
"""

from ...common.softmax import LOG2_E, LOWEST
from ..primitives.gluon import gl, jit
from ..primitives.matmuls import ROWS, zeros

LARGEST_WEIGHT = gl.constexpr(448.0)
# `bits` is held times 2^-24. As float16 that is subnormal, so converting leaves the rounded integer in the low byte.
PER_DOUBLING = gl.constexpr(8 * 2.0**-24)
LARGEST_BITS = gl.constexpr(126 * 2.0**-24)


@jit
def row_maxima(scores: gl.tensor) -> gl.tensor:
    """In four independent chains for each thread. With two, each comparison would wait for the one before."""
    tile_max = gl.max(gl.max(gl.max(scores.reshape([ROWS, scores.shape[1] // 8, 4, 2]), 1), 2), 1)
    return gl.maximum(gl.convert_layout(tile_max, gl.SliceLayout(1, scores.type.layout), assert_trivial=True), LOWEST)


@jit
def bits_of_scaled(scores: gl.tensor, tile_max: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """In one multiply-add each. The offset is rounded down, since the bits 127 are a NaN."""
    factor = scale * (LOG2_E * PER_DOUBLING)
    code: gl.constexpr = "fma.rm.f32 $0, $1, $2, $3;"
    offset = gl.inline_asm_elementwise(code, "=f,f,f,f", [-tile_max, factor, LARGEST_BITS], gl.float32, True, 1)
    return scores * factor[:, None] + gl.minimum(offset, -LOWEST)[:, None]


@jit
def bits_of(scores: gl.tensor, tile_max: gl.tensor) -> gl.tensor:
    """For scores that may hold a huge finite mask."""
    return (scores - tile_max[:, None]) * (LOG2_E * PER_DOUBLING) + LARGEST_BITS


@jit
def pack(bits: gl.tensor) -> gl.tensor:
    """Four to an int32, with the keys in the order in which V was stored, so that none leaves its thread.

    A negative number becomes zero, and a NaN stays one.
    """
    ordered = bits.reshape([ROWS, bits.shape[1] // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(bits.shape)
    operand = gl.convert_layout(ordered, gl.DotOperandLayout(0, zeros(8, 32).type.layout, 4), assert_trivial=True)
    code: gl.constexpr = (
        "{ .reg .b32 low, high; cvt.rn.relu.f16x2.f32 low, $5, $4; cvt.rn.relu.f16x2.f32 high, $7, $6;"
        "prmt.b32 $0, low, high, 0x6420; } mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    )
    return gl.inline_asm_elementwise(code, "=r,=r,=r,=r,f,f,f,f", [operand], gl.int32, True, 4)


@jit
def unpack(packed: gl.tensor, accumulator: gl.tensor) -> gl.tensor:
    operand = gl.convert_layout(packed, gl.DotOperandLayout(0, accumulator.type.layout, 4), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [operand], gl.float8e4nv, True, 4)
