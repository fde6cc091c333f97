"""A warpgroup's tiles of scores and weights, between its two matmuls."""

from ..helpers import select
from ..walk import key_start
from .gluon import constexpr_function, fence_async_shared, gl, jit, mbarrier
from .pipeline import ROWS, lap_of, matrices, slot_of


@jit
def widened(tile: gl.tensor) -> gl.tensor:
    """bfloat16 as float32 in one instruction each, where Triton's own conversion takes three for a pair."""
    if tile.dtype == gl.bfloat16:
        code: gl.constexpr = "mul.lo.u32 $0, $2, 65536; and.b32 $1, $2, 0xffff0000;"
        tile = gl.inline_asm_elementwise(code, "=&r,=r,r", [tile], gl.float32, True, 2)
    return tile


@constexpr_function
def _bits(count: int) -> tuple[str, str]:
    """Code that gives a thread's nth key the nth bit, as a constant that ptxas can see, and its constraints."""
    return "".join(f"mov.b32 ${n}, {1 << n};" for n in range(count)), ",".join(["=r"] * count + ["r"] * count)


@jit
def key_vectors_of(rings: gl.tuple, count: gl.tensor, column: gl.tensor, tiles: gl.constexpr) -> gl.tuple:
    slot = slot_of(count, tiles.stages + 1)
    return [vector.index(slot).load(column.type.layout)[None, :] for vector in rings[3]]


@jit
def after_dropout(
    weights: gl.tensor, place: gl.tuple, work: gl.tuple, site: gl.constexpr, tiles: gl.constexpr
) -> gl.tensor:
    if site.drops:
        _, rings, item, given = work
        query = item[3] + gl.arange(0, ROWS, gl.SliceLayout(1, weights.type.layout))
        column = gl.arange(0, tiles.keys, gl.SliceLayout(0, weights.type.layout))
        key = key_start(place[0], item[4:], given[1], tiles) + column
        tile = (weights, (), key_vectors_of(rings, place[1], column, tiles))
        weights = select(site.kept(tile, item[:3], query[:, None], key[None, :], given[0]), weights, 0.0)
    return weights


@jit
def scores_of(
    dots: gl.tensor,
    place: gl.tuple,
    rings: gl.tuple,
    item: gl.tuple,
    given: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
    W: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tensor:
    """`place` is the tile's step in its item, its number overall, and the staged tiles used so far.

    The site's function takes the dot products, what its ranges of keys need, the key vectors and any staged tile.
    """
    step, count, used = place
    captured, schedule = given
    query = item[3] + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    start = key_start(step, item[4:], schedule, tiles)
    column = gl.arange(0, tiles.keys, gl.SliceLayout(0, dots.type.layout))
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    each: gl.constexpr = tiles.keys // 4
    bit = gl.inline_asm_elementwise(_bits(each)[0], _bits(each)[1], [column], gl.int32, True, each)
    tile = (dots, (start + (lane & 3) * 2, bit[None, :]), ())
    if MASKED or site.unmasked_reads_vectors:
        tile = tile[:2] + (key_vectors_of(rings, count, column, tiles),)
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        slot = slot_of(used, tiles.staged_stages) * tiles.warpgroups + W
        mbarrier.wait(rings[4][1].index(slot), lap_of(used, tiles.staged_stages))
        tile += (widened(matrices(rings[4][0], slot)[0].load(dots.type.layout)),)
    if MASKED:
        scores = site.masked(tile, item[:3], query[:, None], (start + column)[None, :], captured)
    else:
        scores = site.unmasked(tile, item[:3], query[:, None], (start + column)[None, :], captured)
    return scores


@jit
def release_staged(
    used: gl.tensor, rings: gl.tuple, site: gl.constexpr, tiles: gl.constexpr, W: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    if tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        fence_async_shared()  # or TMA may refill the tile under the loads that still read it
        mbarrier.arrive(rings[4][2].index(slot_of(used, tiles.staged_stages) * tiles.warpgroups + W))
        used += 1
    return used


@jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums within each thread. The four threads of a row are added once, after the last tile."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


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
