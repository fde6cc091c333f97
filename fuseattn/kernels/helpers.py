"""Device functions that give Triton torch's arithmetic, for generated code to call."""

import triton
import triton.language as tl

from . import devices

INTERPRETING = tl.constexpr(devices.INTERPRETING)


@triton.jit
def floor_divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    return top // bottom - ((top % bottom != 0) & ((top < 0) != (bottom < 0))).to(tl.int32)


@triton.jit
def remainder(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    return top - floor_divide(top, bottom) * bottom


@triton.jit
def divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Correctly rounded, unlike `/`: a bucket index may hang on the last bit."""
    return tl.div_rn(top, bottom)


@triton.jit
def round_f16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def round_bf16(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        result = tl.where(x == x, rounded, x)
    else:
        result = x.to(tl.bfloat16).to(tl.float32)
    return result


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:
        result = 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    bottom = 1.0 + tl.exp2(x * -1.4426950408889634)
    if INTERPRETING:
        result = 1.0 / bottom
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [bottom], tl.float32, True, 1)
    return result


@triton.jit
def select(condition: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`tl.where` on float32. Left to LLVM, each half of a compound condition costs a selection of its own."""
    if INTERPRETING:
        result = tl.where(condition, chosen, other)
    else:
        result = tl.inline_asm_elementwise(
            "selp.f32 $0, $2, $3, $1;", "=f,b,f,f", [condition, chosen, other], tl.float32, True, 1
        )
    return result


@triton.jit
def at_most(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`left <= right` on int32. Left to LLVM, a tile of these is packed into bits, at three times the cost."""
    if INTERPRETING:
        result = left <= right
    else:
        result = tl.inline_asm_elementwise("setp.le.s32 $0, $1, $2;", "=b,r,r", [left, right], tl.int1, True, 1)
    return result


@triton.jit
def prefetch(pointers: tl.tensor, LEVEL: tl.constexpr) -> None:
    tl.inline_asm_elementwise(f"prefetch.global.L{LEVEL} [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
