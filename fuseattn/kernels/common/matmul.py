"""The matmul of the portable kernels."""

import triton
import triton.language as tl

from ..codegen.helpers import INTERPRETING


@triton.jit
def as_multiplied(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounded to TF32 where that is the precision, as in cuBLAS. The tensor cores would truncate, which is a bias."""
    if PRECISION == "tf32" and x.dtype == tl.float32 and not INTERPRETING:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)
    return x


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, where the total may be None."""
    return tl.dot(as_multiplied(left, PRECISION), as_multiplied(right, PRECISION), total, input_precision=PRECISION)
