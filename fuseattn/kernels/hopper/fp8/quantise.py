"""Quantizes Q, K and V for the FP8 kernel.

A number is quantized * scale. Scales are powers of two, so that short of underflow, how a number is rounded does not
depend on the others of its block.
"""

import triton
import triton.language as tl

from ...common.coordinates import head_of, rows_of
from ...common.rows import computed_rows, load_rows
from ...common.signature import Operand
from .arguments import BlockGrid, QuantizedOperand
from .config import FP8_TILE

_LARGEST_FP8 = tl.constexpr(448.0)
_TILE = tl.constexpr(FP8_TILE)


@triton.jit
def _rotation(WIDTH: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A Hadamard matrix with random signs. Without them, an offset that all features share would gather in one."""
    row, column = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    parity = row & column
    for shift in tl.static_range(3):
        parity ^= parity >> (4 >> shift)
    return tl.where((parity ^ (column * column * 0x1E3779B1 >> 19)) & 1 == 0, 1.0, -1.0).to(dtype)


@triton.jit
def _finite_abs(x: tl.tensor) -> tl.tensor:
    """A NaN or an infinity in an unused slot of a cache must not decide its block's scale."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def _power_above(size: tl.tensor) -> tl.tensor:
    """At least 2^-40, so that the product of two can still be scaled down."""
    bits = tl.maximum(size, 2.0**-40).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """With Triton's own conversion, ptxas 12.8 leaves half of a word unset where it sees two equal pairs."""
    code: tl.constexpr = (
        "{ .reg .b16 a, b; .reg .b32 c, d;"
        "cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
        "cvt.u32.u16 c, a; cvt.u32.u16 d, b; mad.lo.u32 $0, d, 65536, c; }"
    )
    return tl.inline_asm_elementwise(code, "=r,f,f,f,f", [x], tl.float8e4nv, True, 4)


@triton.jit
def _in_operand_order(place: tl.tensor) -> tl.tensor:
    """A thread's weights lie in pairs, but an 8-bit matmul takes them in fours. V's keys are reordered to match."""
    return (place & ~14) | (place >> 1 & 6) | (place << 2 & 8)


@triton.jit
def _quantise_block(
    number: tl.tensor,
    operand: Operand,
    results: QuantizedOperand,
    rotation: tl.tensor,
    grid: BlockGrid,
    captured: tl.tuple,
    site: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """Q has a scale for each row, and K and V one for each block. A block of V is stored transposed."""
    blocks, length = grid.blocks, grid.length
    owner, block = number // blocks, tl.cast(number, tl.int64)
    at = head_of(owner, grid.heads, grid.groups)
    place, feature = tl.arange(0, _TILE), tl.arange(0, form.width)[None, :]
    first = number % blocks * _TILE
    position = first + (_in_operand_order(place) if form.name == "v" else place)
    dtype: tl.constexpr = operand.pointer.dtype.element_ty
    if site.piece:
        rows = computed_rows(site.row, at, tl.minimum(position, length - 1), captured, dtype, site.piece, form.width)
    else:
        rows = load_rows(rows_of(operand, at, position[:, None], feature), position < length, form.size, True)
    rows = tl.dot(rows, tl.trans(rotation)) if form.rotates else rows.to(tl.float32)
    if not form.is_quantized:
        largest = tl.max(_finite_abs(rows), 1, keep_dims=True)
        if form.name == "q":
            scale = _power_above(largest / _LARGEST_FP8)
            tl.store(results.scales + block * _TILE + place[:, None], scale / form.width if form.rotates else scale)
        else:
            scale = _power_above(tl.max(largest) / _LARGEST_FP8)
            tl.store(results.scales + block, scale)
        rows = tl.fma(rows, 0.0, rows * (1 / scale))  # an infinity must become a NaN, and not the largest number
    elif site.is_scaled:
        stored_scales = site.scale(at, tl.minimum(position, length - 1), captured)
        is_used = tl.max(tl.abs(rows), 1) > 0  # an empty slot's scale is often one, and far above the others
        scale = _power_above(tl.max(tl.where(is_used, _finite_abs(stored_scales), 0.0)))
        log2_ratios = tl.minimum(tl.log2(tl.abs(stored_scales) / scale), 0.0)
        rows = tl.where(stored_scales[:, None] < 0, -rows, rows)
        tl.store(results.scales + block, scale)
        tl.store(results.ratios + block * _TILE + (position - first), tl.fma(stored_scales, 0.0, log2_ratios))
    within = feature * _TILE + place[:, None] if form.name == "v" else place[:, None] * form.width + feature
    tl.store(results.quantized + block * (_TILE * form.width) + within, _rounded(rows))


@triton.jit
def fuseattn_quantise(
    operand: tl.tuple, results: tl.tuple, grid: tl.tuple, captured: tl.tuple, site: tl.constexpr, form: tl.constexpr
) -> None:
    operand, results, grid = Operand(*operand), QuantizedOperand(*results), BlockGrid(*grid)
    rotation = _rotation(form.width, operand.pointer.dtype.element_ty)
    for number in range(tl.program_id(0), grid.all_blocks, tl.num_programs(0)):
        _quantise_block(number, operand, results, rotation, grid, captured, site, form)
