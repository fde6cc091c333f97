"""What a warpgroup's tile of scores is computed from. Its rows are 64 keys, and its columns a step's queries.

`work` is (the slot of the keys, the item, the key vectors, the rings, what is written, grid, captured, schedule).
`step` is (its place, the steps before it, the staged tiles before it).
"""

from ...backward.rows import vector_kind, vector_word
from ...backward.scores import recomputed
from ..gluon import gl, jit, mbarrier, warpgroup_mma
from ..matmuls import by_row, disguised, zeros
from ..pipeline import ROWS, lap_of, matrices, slot_of
from ..scores import widened


@jit
def word_of(
    n: gl.constexpr,
    like: gl.tensor,
    count: gl.tensor,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tensor:
    """For the step's queries from the `FIRST` on."""
    buffer = work[3][2].index(slot_of(count, tiles.stages) * vector_word(site, site.query_vector_count) + n)
    return buffer.slice(FIRST, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@jit
def tile_of(
    dots: gl.tensor,
    step: gl.tuple,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """The first arguments of the site's functions: the tile, and where it lies."""
    place, count, _ = step
    vectors = ()
    for n in gl.static_range(site.query_vector_count):
        low = word_of(vector_word(site, n), dots, count, work, site, tiles, FIRST)
        if vector_kind(site, n) == "l":
            high = word_of(vector_word(site, n) + 1, dots, count, work, site, tiles, FIRST).to(gl.int32, bitcast=True)
            vectors += (high.to(gl.int64) << 32 | low.to(gl.uint32, bitcast=True).to(gl.int64),)
        elif vector_kind(site, n) == "i":
            vectors += (low.to(gl.int32, bitcast=True),)
        else:
            vectors += (low,)
    query = place[3] + FIRST + gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    key = first_key(work[1], tiles, W) + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    return (dots, [by_row(vector, dots) for vector in work[2]], vectors), (place[:3], query[None, :], key[:, None])


@jit
def first_key(item: gl.tuple, tiles: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    return item[3] + W * (tiles.owned - ROWS)


@jit
def weights_of(
    located: gl.tuple,
    step: gl.tuple,
    work: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """And the slope of the scores."""
    tile, at = located
    dots, count, used = tile[0], step[1], step[2]
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        ring, slot = work[3][3], slot_of(used, tiles.staged_stages) * 2 + W
        if FIRST == 0:
            mbarrier.wait(ring[1].index(slot), lap_of(used, tiles.staged_stages))
        staged = matrices(ring[0], slot)[0].slice(FIRST, dots.shape[1])
        tile += (widened(staged.permute([1, 0]).load(dots.type.layout)),)
    words = ((), word_of(1, dots, count, work, site, tiles, FIRST))
    if site.has_origin:
        words += (word_of(2, dots, count, work, site, tiles, FIRST),)
    return recomputed(tile, words, at, work[6], site, tiles.ragged, MASKED)


@jit
def owned_operands(work: gl.tuple, count: gl.tensor) -> gl.tuple:
    """K and V."""
    return matrices(work[3][0][0], disguised(work[0], count))


@jit
def step_operands(
    work: gl.tuple, count: gl.tensor, tiles: gl.constexpr, FIRST: gl.constexpr, SIZE: gl.constexpr
) -> gl.tuple:
    """Some rows of Q and of the result's gradient."""
    whole = matrices(work[3][1][0], disguised(slot_of(count, tiles.stages), count))
    return [matrix.slice(FIRST, SIZE) for matrix in whole]


@jit
def start_product(owned: gl.shared_memory_descriptor, stepped: gl.shared_memory_descriptor) -> gl.base_value:
    return warpgroup_mma(owned, stepped.permute([1, 0]), zeros(stepped.shape[0]), use_acc=False, is_async=True)
