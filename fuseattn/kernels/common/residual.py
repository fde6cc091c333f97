"""Writes and reads the bits that a 16-bit result loses, in the format of `ir/residual.py`."""

import triton
import triton.language as tl

from ...ir import residual

_CODE_MASK = tl.constexpr(2**residual.CODE_BITS - 1)
_SPARE_BITS = tl.constexpr(32 - residual.CODE_BITS)
_FIRST_WORD, _RUN = tl.constexpr(residual.FIRST_WORD), tl.constexpr(residual.RUN)


@triton.jit
def residual_words(result: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """For a tile of rows in float32: a byte for each feature, four to a word."""
    codes = result.to(tl.int32, bitcast=True) >> SHIFT & _CODE_MASK
    even, odd = tl.split(codes.reshape([codes.shape[0], codes.shape[1] // _RUN, 2, 4, 2]))
    low, high = tl.split((even | odd << 8).permute([0, 1, 3, 2]))
    return (low | high << 16).reshape([codes.shape[0], codes.shape[1] // 4]).to(tl.float32, bitcast=True)


@triton.jit
def residual_places(rows: tl.tensor, word: tl.tensor, features: tl.tensor) -> tl.tuple:
    """Pointers to these words, from a column of pointers to the rows' statistics, and which of the words exist."""
    return rows + _FIRST_WORD + word, word // 4 * _RUN < features


@triton.jit
def with_residual(rounded: tl.tensor, words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """`rounded` is the stored result, as float32."""
    words = words.to(tl.int32, bitcast=True).reshape([rounded.shape[0], rounded.shape[1] // _RUN, 4])
    pairs = tl.join(words, words >> 16).permute([0, 1, 3, 2])
    codes = tl.join(pairs, pairs >> 8).reshape(rounded.shape)
    steps = rounded.to(tl.int32, bitcast=True) >> SHIFT
    steps += (codes - steps) << _SPARE_BITS >> _SPARE_BITS
    restored = (steps << SHIFT).to(tl.float32, bitcast=True)
    return tl.where(restored == restored, restored, rounded)  # a step from zero or infinity may be a NaN
