"""What the generated code needs to apply a mask as bits: see `codegen/key_bits.py`."""

from ...codegen.contract import KeyBits
from ...codegen.key_bits import own_first_key
from .gluon import constexpr_function, gl, jit
from .matmuls import by_row


@constexpr_function
def _bit_code(count: int) -> str:
    """Gives a thread's nth column the nth bit, as a constant that ptxas can see."""
    return "".join(f"mov.b32 ${n}, {1 << n};" for n in range(count))


@constexpr_function
def _offset_code(count: int) -> str:
    """A thread has two of every eight columns."""
    return "".join(f"mov.f32 ${n}, {n // 2 * 8 + n % 2}.0;" for n in range(count))


@constexpr_function
def _constraints(result: str, count: int) -> str:
    return ",".join([f"={result}"] * count + ["r"] * count)


@jit
def bits_of(dots: gl.tensor, first_column: gl.tensor, words: gl.tuple) -> KeyBits:
    each: gl.constexpr = dots.shape[1] // 4
    column = gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    bit = gl.inline_asm_elementwise(_bit_code(each), _constraints("r", each), [column], gl.int32, True, each)
    offset = gl.inline_asm_elementwise(_offset_code(each), _constraints("f", each), [column], gl.float32, True, each)
    return KeyBits(own_first_key(first_column), bit[None, :], offset[None, :], [by_row(word, dots) for word in words])
