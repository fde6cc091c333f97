"""A softmax that neither seeks maxima nor rescales, for kernels whose loops cannot branch.

After one exact step, a walk keeps its rows' maxima. Floating point is as precise above one as below it, so that loses
nothing while the sums stay in range. If any has left it at the end, the walk is made again in exact steps.
"""

import triton
import triton.language as tl

from .softmax import Softmax

_HIDDEN = tl.constexpr(-1024.0)  # a lower maximum is taken for a mask's
_BFLOAT16_RANGE = tl.constexpr(2.0**48)


@triton.jit
def after_first_step(state: Softmax) -> Softmax:
    """A row that has seen no key yet goes on from a maximum of zero, beside which its weights so far are zero."""
    is_hidden = state.row_max < _HIDDEN
    decay = tl.where(is_hidden, 0.0, 1.0)
    return Softmax(state.weighted * decay[:, None], tl.where(is_hidden, 0.0, state.row_max), state.row_sum * decay)


@triton.jit
def is_spoilt(state: Softmax, exists: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For any row that exists, also by a NaN. In float16 no weight may overflow, nor be under half of eager's."""
    least: tl.constexpr = 0.5 if dtype == tl.float16 else 1 / _BFLOAT16_RANGE
    most: tl.constexpr = 2.0**15 if dtype == tl.float16 else _BFLOAT16_RANGE
    is_precise = (state.row_sum > least) & (state.row_sum < most)
    return tl.max((exists & ~is_precise).to(tl.int32), 0) != 0
