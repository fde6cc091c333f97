"""A `Softmax` state in a warpgroup's registers.

Its `weighted` is a tuple of accumulators, one for each chunk of V. Its `row_sum` has a column for each of the four
threads that share a row, so that a step needs no shuffles. `row_totals` adds those after the last step.
"""

from ...common.softmax import LOWEST, Softmax
from .gluon import gl, jit
from .matmuls import ROWS, by_row, zeros

# A lazy weight may grow nearly to the limit of its type. But in training, a key that dominates its row must weigh
# exactly one: the backward pass would magnify the rounding of any other number.
_DOMINANT = gl.constexpr(128.0)


@jit
def lowest_maxima(KEYS: gl.constexpr) -> gl.tensor:
    """The `row_max` before any key, for tiles of this many."""
    return gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, zeros(KEYS).type.layout))


@jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """The `row_sum` of one tile."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def decayed(weighted: gl.tuple, decay: gl.tensor) -> gl.tuple:
    return [chunk * by_row(decay, chunk) for chunk in weighted]


@jit
def rescaled(state: Softmax, decay: gl.tensor, new_max: gl.tensor) -> Softmax:
    """The same state under a new maximum, where decay = exp(row_max - new_max)."""
    return Softmax(decayed(state.weighted, decay), new_max, state.row_sum * by_row(decay, state.row_sum))


@jit
def row_totals(state: Softmax) -> Softmax:
    """With one sum for each row."""
    row_sum = gl.convert_layout(gl.sum(state.row_sum, 1), state.row_max.type.layout, assert_trivial=True)
    return Softmax(state.weighted, state.row_max, row_sum)


@jit
def any_above(rows: gl.tensor, LIMIT: gl.constexpr) -> gl.tensor:
    """Whether any of this warp's rows passes the limit.

    Triton has no vote. So one statement compares each thread's two rows, and a second one gives the vote as a scalar.
    """
    compare: gl.constexpr = (
        f"{{ .reg .pred over; .reg .f32 most; max.f32 most, $2, $3; setp.gt.f32 over, most, {LIMIT};"
    )
    gl.inline_asm_elementwise(compare, "=r,=r,f,f", [rows], gl.int32, False, 2)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, over, 0xffffffff; }", "=b", [], gl.int1, False, 1)


@jit
def are_too_large(sums: gl.tensor, site: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Whether this warp must find its rows' maxima anew, given the `thread_sums` of weights under the old ones."""
    return any_above(sums, _DOMINANT if site.trains else 2.0**14 if dtype == gl.float16 else 2.0**48)
