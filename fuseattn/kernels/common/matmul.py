"""The matmuls of the portable kernels. `PRECISION` says how float32 operands are multiplied: see `Call.precision`."""

import triton
import triton.language as tl

from ...ir import spec
from ..codegen.helpers import INTERPRETING
from . import bf16x6
from .wide_rows import NARROW_HEAD_SIZE, load_features

_NARROW_FLOAT32_SIZE = tl.constexpr(spec.NARROW_FLOAT32_SIZE)
_CHUNK_BITS = tl.constexpr(1024)  # of a wide row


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
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _in_chunks(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, DEPTH: tl.constexpr, MIRRORED: tl.constexpr
) -> tl.tensor:
    """Each chunk's sum is rounded, so tiles must be cut as `WideRows` are to give the wide kernels' bits."""
    if left.shape[1] > DEPTH:
        lefts, rights = _halves(left), _halves(right)
        result = _in_chunks(
            lefts[1], rights[1], _in_chunks(lefts[0], rights[0], total, DEPTH, MIRRORED), DEPTH, MIRRORED
        )
    else:
        result = bf16x6.product(bf16x6.split(left), bf16x6.transposed(bf16x6.split(right)), total, MIRRORED)
    return result


@triton.jit
def dot_products(
    left: tl.tensor,
    right: tl.tensor,
    total: tl.tensor,
    PRECISION: tl.constexpr,
    MIRRORED: tl.constexpr = False,
    ANY_ORDER: tl.constexpr = False,
) -> tl.tensor:
    """`total + left @ right.T`, of two tiles or two `WideRows`. A `MIRRORED` K Q^T has the very bits of Q K^T.

    `ANY_ORDER` says that no other kernel will compute these products again.
    """
    if not isinstance(left, tl.tensor):
        depth: tl.constexpr = _CHUNK_BITS // left.starts.dtype.element_ty.primitive_bitwidth
        result = tl.zeros([left.starts.shape[0], right.starts.shape[0]], tl.float32)
        for first in range(0, left.size, depth):
            result = dot_products(
                load_features(left, first, depth), load_features(right, first, depth), result, PRECISION
            )
    elif PRECISION == "bf16x6" and left.dtype == tl.float32:
        is_whole: tl.constexpr = left.shape[1] <= (NARROW_HEAD_SIZE if ANY_ORDER else _NARROW_FLOAT32_SIZE)
        result = _in_chunks(left, right, total, left.shape[1] if is_whole else _CHUNK_BITS // 32, MIRRORED)
    else:
        result = matmul(left, as_multiplied(tl.trans(right), PRECISION), total, PRECISION)
    return result
