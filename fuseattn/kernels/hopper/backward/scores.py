"""A warpgroup's tiles of weights and of gradients, for its 64 keys and a step's queries from the `FIRST` on."""

from ...backward.rows import vector_kind, vector_word
from ...backward.scores import differentiated, recomputed
from ..gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from ..matmuls import by_row, disguised, zeros
from ..pipeline import ROWS, await_filled, lap_of, matrices, slot_of
from ..scores import widened


@jit
def _word(buffers: gl.tuple, n: gl.constexpr, like: gl.tensor, site: gl.constexpr, FIRST: gl.constexpr) -> gl.tensor:
    words, slot = buffers
    buffer = words.index(slot * vector_word(site, site.query_vector_count) + n)
    return buffer.slice(FIRST, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@jit
def _query_vectors(buffers: gl.tuple, like: gl.tensor, site: gl.constexpr, FIRST: gl.constexpr) -> gl.tuple:
    vectors = ()
    for n in gl.static_range(site.query_vector_count):
        low = _word(buffers, vector_word(site, n), like, site, FIRST)
        if vector_kind(site, n) == "l":
            high = _word(buffers, vector_word(site, n) + 1, like, site, FIRST).to(gl.int32, bitcast=True)
            vectors += (high.to(gl.int64) << 32 | low.to(gl.uint32, bitcast=True).to(gl.int64),)
        elif vector_kind(site, n) == "i":
            vectors += (low.to(gl.int32, bitcast=True),)
        else:
            vectors += (low,)
    return vectors


@jit
def step_operands(
    rings: gl.tuple, count: gl.tensor, tiles: gl.constexpr, FIRST: gl.constexpr, SIZE: gl.constexpr
) -> gl.tuple:
    """Some rows of Q and of the result's gradient."""
    whole = matrices(rings[1][0], disguised(slot_of(count, tiles.stages), count))
    return [matrix.slice(FIRST, SIZE) for matrix in whole]


@jit
def start_products(work: gl.tuple, operands: gl.tuple, count: gl.tensor, W: gl.constexpr) -> gl.tuple:
    """The dot products and the weights' gradients."""
    k, v = matrices(work[3][0][0], disguised(work[0], count))
    q, d_out = operands
    empty = zeros(q.shape[0])
    dots = warpgroup_mma(k.slice(W * ROWS, ROWS), q.permute([1, 0]), empty, use_acc=False, is_async=True)
    return dots, warpgroup_mma(v.slice(W * ROWS, ROWS), d_out.permute([1, 0]), empty, use_acc=False, is_async=True)


@jit
def gradients_of(
    products: gl.tuple,
    step: gl.tuple,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """The weights of the values and the gradients of the dot products. The second product is still in flight."""
    dots, pending = products
    place, count, used = step
    _, item, key_vectors, rings, _, _, captured, _ = work
    buffers = (rings[2], slot_of(count, tiles.stages))
    tile = (dots, [by_row(vector, dots) for vector in key_vectors], _query_vectors(buffers, dots, site, FIRST))
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        slot = slot_of(used, tiles.staged_stages) * 2 + W
        if FIRST == 0:
            mbarrier.wait(rings[3][1].index(slot), lap_of(used, tiles.staged_stages))
        staged = matrices(rings[3][0], slot)[0].slice(FIRST, dots.shape[1])
        tile += (widened(staged.permute([1, 0]).load(dots.type.layout)),)
    query = place[3] + FIRST + gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    key = item[3] + W * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    at = (place[:3], query[None, :], key[:, None])
    words = ((), _word(buffers, 1, dots, site, FIRST))
    if site.has_origin:
        words += (_word(buffers, 2, dots, site, FIRST),)
    weights, slope = recomputed(tile, words, at, captured, site, tiles.ragged, MASKED)
    if site.masked_varies if MASKED else site.unmasked_varies:  # a third tile would not fit the registers
        d_weights = warpgroup_mma_wait(0, deps=[pending])
    else:
        # This wait has already succeeded. Its branch stops ptxas from hoisting the next one above the exponentials.
        await_filled(rings[1], count, tiles)
        d_weights, weights = warpgroup_mma_wait(0, deps=[pending, weights])
    mean = _word(buffers, 0, dots, site, FIRST)
    found = differentiated((weights, slope), d_weights, mean, tile, at, captured, site, tiles.ragged, MASKED)
    return [gradient.to(rings[1][0][0].dtype) for gradient in found]
