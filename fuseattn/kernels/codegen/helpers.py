"""Device functions that give Triton torch's arithmetic, for generated code to call."""

import triton
import triton.language as tl

from .. import devices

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
def _on_floats(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(f"{INSTRUCTION} $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _on_pairs(INSTRUCTION: tl.constexpr, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(f"{INSTRUCTION} $0, $1, $2;", "=f,f,f", [left, right], tl.float32, True, 1)


# LLVM and ptxas contract a product and a sum into one rounding, unless an instruction names its rounding mode.
@triton.jit
def add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left + right if INTERPRETING else _on_pairs("add.rn.f32", left, right)


@triton.jit
def subtract(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left - right if INTERPRETING else _on_pairs("sub.rn.f32", left, right)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left * right if INTERPRETING else _on_pairs("mul.rn.f32", left, right)


# The instructions of torch's CUDA kernels. Triton's own versions flush subnormal numbers to zero.
@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x) if INTERPRETING else _on_floats("cvt.rmi.f32.f32", x)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x) if INTERPRETING else _on_floats("cvt.rpi.f32.f32", x)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x) if INTERPRETING else _on_floats("ex2.approx.f32", x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x) if INTERPRETING else _on_floats("rsqrt.approx.f32", x)


@triton.jit
def truncate(x: tl.tensor, INTEGER: tl.constexpr) -> tl.tensor:
    """To LLVM, the integer of a NaN or of a float out of range is undefined, and so is all that reads it."""
    if INTERPRETING:
        result = x.to(INTEGER)
    elif INTEGER.primitive_bitwidth == 64:
        result = tl.inline_asm_elementwise("cvt.rzi.s64.f32 $0, $1;", "=l,f", [x], tl.int64, True, 1)
    else:
        result = tl.inline_asm_elementwise("cvt.rzi.s32.f32 $0, $1;", "=r,f", [x], tl.int32, True, 1)
    return result


@triton.jit
def round_f16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def round_f16_from_bf16(x: tl.tensor) -> tl.tensor:
    """LLVM would narrow the operands of a sum first, as if float16 held every bfloat16, and overflow."""
    if INTERPRETING:
        narrow = x.to(tl.float16)
    else:
        narrow = tl.inline_asm_elementwise("cvt.rn.f16.f32 $0, $1;", "=h,f", [x], tl.float16, True, 1)
    return narrow.to(tl.float32)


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
