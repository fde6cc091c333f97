"""The operands and accumulators of a warpgroup's matmuls, in the register layouts that WGMMA imposes."""

from .gluon import gl, jit

ROWS = gl.constexpr(64)  # of a warpgroup's matmul


@jit
def zeros(COLUMNS: gl.constexpr, DEPTH: gl.constexpr = 16) -> gl.tensor:
    """An accumulator. One instruction sums over `DEPTH` elements, which are 32 bytes."""
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH]))


@jit
def by_row(rows: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A vector over the rows, as a column in the layout of `tile`."""
    return gl.convert_layout(rows, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@jit
def widened(tile: gl.tensor) -> gl.tensor:
    """bfloat16 as float32 in one instruction each, where Triton's own conversion takes three for a pair."""
    if tile.dtype == gl.bfloat16:
        code: gl.constexpr = "mul.lo.u32 $0, $2, 65536; and.b32 $1, $2, 0xffff0000;"
        tile = gl.inline_asm_elementwise(code, "=&r,=r,r", [tile], gl.float32, True, 2)
    return tile


@jit
def pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pairs of 16-bit weights as int32. Carried round a loop as floats, each pair would be taken apart and rejoined."""
    if dtype == gl.float16:
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    else:
        code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(code, "=r,=r,f,f", [weights], gl.int32, True, 2)


@jit
def unpack(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype.value, True, 2)


@jit
def as_operand(weights: gl.tensor, accumulator: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, accumulator.type.layout, 2), assert_trivial=True)


@jit
def opaque_to_compiler(number: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`number` plus the sign bit of `count`, which is zero, though ptxas cannot know that.

    ptxas 12.8 shares the WGMMA descriptors of one address between blocks even where the first may be skipped, and the
    second then reads garbage. So no two blocks may be seen to multiply from the same address.
    """
    return number + gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [count], gl.int32, False, 1)
