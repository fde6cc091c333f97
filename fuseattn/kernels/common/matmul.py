"""The matmuls of the portable kernels. `PRECISION` says how float32 operands are multiplied: see `Call.precision`."""

import triton
import triton.language as tl

from ..codegen.helpers import INTERPRETING
from . import bf16x6
from .wide_rows import load_features


@triton.jit
def as_multiplied(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounded to TF32 where that is the precision, as in cuBLAS. The tensor cores would truncate, which is a bias."""
    if PRECISION == "tf32" and x.dtype == tl.float32 and not INTERPRETING:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)
    return x


@triton.jit
def as_factor(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A tile as the tensor cores take it, which may be in `Pieces`."""
    return bf16x6.split(x) if PRECISION == "bf16x6" and x.dtype == tl.float32 else as_multiplied(x, PRECISION)


@triton.jit
def matmul(left: tl.tensor, factor: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ factor`, where the total may be None."""
    if PRECISION == "bf16x6" and left.dtype == tl.float32:
        result = bf16x6.product(bf16x6.split(left), factor, total, MIRRORED=False)
    else:
        result = tl.dot(as_multiplied(left, PRECISION), factor, total, "tf32" if PRECISION == "tf32" else "ieee")
    return result


@triton.jit
def dot_products(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr, MIRRORED: tl.constexpr = False
) -> tl.tensor:
    """`total + left @ right.T`, of two tiles or two `WideRows`. A `MIRRORED` K Q^T has the very bits of Q K^T."""
    if not isinstance(left, tl.tensor):
        depth: tl.constexpr = 1024 // left.starts.dtype.element_ty.primitive_bitwidth
        result = tl.zeros([left.starts.shape[0], right.starts.shape[0]], tl.float32)
        for first in range(0, left.size, depth):
            result = dot_products(
                load_features(left, first, depth), load_features(right, first, depth), result, PRECISION
            )
    elif PRECISION == "bf16x6" and left.dtype == tl.float32:
        result = bf16x6.product(bf16x6.split(left), bf16x6.transposed(bf16x6.split(right)), total, MIRRORED)
    else:
        result = matmul(left, as_multiplied(tl.trans(right), PRECISION), total, PRECISION)
    return result
