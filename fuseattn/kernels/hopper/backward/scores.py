"""Recomputes a warpgroup's weights. Its tiles are transposed: a row for each of 64 keys, and a column for each query.

A tile holds a step's queries from the `FIRST` on.
"""

from ...backward.row_stats import LSE_WORD, RowStats, fetched_words, number_of, vector_kind, vector_word
from ...backward.scores import Indices, recompute_scores, score_gradients, weights_from
from ...codegen.contract import Head, ScoreInputs
from ..primitives.bits import bits_of
from ..primitives.gluon import aggregate, first_two_swapped, gl, jit
from ..primitives.matmuls import ROWS, by_row, widened, zeros
from .state import Step, Warpgroup, Work, first_own_key


@aggregate
class Tile:
    """What the site's functions take for a tile of scores."""

    inputs: ScoreInputs  # but for a staged tile
    indices: Indices


@jit
def row_stat(wg: Warpgroup, step: Step, WORD: gl.constexpr, example: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """A word of the `row_stats` for each column of `example`."""
    queries = wg.channels.queries
    buffer = wg.channels.row_stats.index(queries.slot(step.counts.queries) * fetched_words(wg.site) + WORD)
    return queries.load_tile(buffer.slice(FIRST, example.shape[1]), example)[None, :]


@jit
def _query_vector(wg: Warpgroup, step: Step, N: gl.constexpr, example: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    vector = row_stat(wg, step, vector_word(wg.site, N), example, FIRST)
    if vector_kind(wg.site, N) == "l":
        high = row_stat(wg, step, vector_word(wg.site, N) + 1, example, FIRST).to(gl.int32, bitcast=True)
        vector = high.to(gl.int64) << 32 | vector.to(gl.uint32, bitcast=True).to(gl.int64)
    elif vector_kind(wg.site, N) == "i":
        vector = vector.to(gl.int32, bitcast=True)
    return vector


@jit
def start_words(wg: Warpgroup, work: Work, at: Head, first_query: gl.tensor, MASKED: gl.constexpr) -> gl.tuple:
    """The loads for a mask's bits, which need no scores. Its code is transposed, so the two lengths change places."""
    started = ()
    if MASKED and wg.site.has_words:
        key = first_own_key(wg, work.item) + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(ROWS).type.layout))
        started = at, key, first_query, wg.site.word_loads(at, key, first_query, first_two_swapped(wg.captured))
    return started


@jit
def words_of(wg: Warpgroup, started: gl.tuple) -> gl.tuple:
    return wg.site.words(*started, first_two_swapped(wg.captured)) if len(started) else ()


@jit
def tile_of(wg: Warpgroup, work: Work, step: Step, dots: gl.tensor, words: gl.tuple, FIRST: gl.constexpr) -> Tile:
    query_vectors = ()
    for n in gl.static_range(wg.site.query_vector_count):
        query_vectors += (_query_vector(wg, step, n, dots, FIRST),)
    query = step.first_query + FIRST + gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    key = first_own_key(wg, work.item) + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    key_vectors = [by_row(vector, dots) for vector in work.key_vectors]
    inputs = ScoreInputs(dots, bits_of(dots, step.first_query + FIRST, words), key_vectors, query_vectors)
    return Tile(inputs, Indices(step.at, query[None, :], key[:, None]))


@jit
def _staged_tile(wg: Warpgroup, step: Step, dots: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    channel = wg.channels.staged
    slot = channel.slot(step.counts.staged, wg.number)
    if FIRST == 0:
        channel.await_filled(step.counts.staged, wg.number)
    (buffer,) = channel.tiles(slot)
    return widened(channel.load_tile(buffer.slice(FIRST, dots.shape[1]).permute([1, 0]), dots))


@jit
def _from_origins(wg: Warpgroup, scores: gl.tensor, indices: Indices) -> gl.tensor:
    """Where only huge rows have an origin, it stays in global memory."""
    last: gl.constexpr = fetched_words(wg.site)  # `grid.stats - 1`, which as a constant holds no register
    scale: gl.constexpr = wg.site.masked_scale
    first = (number_of(indices.at, wg.grid) * (last + 1) + last) * wg.grid.padded_queries
    origin = gl.load(wg.row_stats + (first + indices.query))
    return gl.fma(scores, scale, -origin) * (1 / scale)


@jit
def weights_of(
    wg: Warpgroup, work: Work, step: Step, tile: Tile, MASKED: gl.constexpr, FIRST: gl.constexpr
) -> gl.tuple:
    """P before any dropout, and score'."""
    site: gl.constexpr = wg.site
    inputs, indices = tile.inputs, tile.indices
    if wg.tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        staged = _staged_tile(wg, step, inputs.dots, FIRST)
        inputs = ScoreInputs(inputs.dots, inputs.key_bits, inputs.key_vectors, inputs.query_vectors, staged)
    scores, derivative = recompute_scores(inputs, indices, wg.captured, site, MASKED)
    origin = None
    if site.fetches_origin:
        if MASKED or site.unmasked_scale is None:
            origin = row_stat(wg, step, fetched_words(site) - 1, inputs.dots, FIRST)
    elif MASKED and site.has_softmax:  # noqa: SIM102
        if work.item.has_huge_rows != 0:
            scores = _from_origins(wg, scores, indices)
    stats = RowStats(delta=None, lse=row_stat(wg, step, LSE_WORD, inputs.dots, FIRST), origin=origin)
    return weights_from(scores, derivative, stats, indices, wg.captured, site, wg.tiles.needs_bounds_check, MASKED)


@jit
def gradients_of(
    wg: Warpgroup,
    tile: Tile,
    weights: gl.tensor,
    derivative: gl.tensor,
    d_weights: gl.tensor,
    delta: gl.tensor,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """P after dropout, and dS."""
    checks: gl.constexpr = wg.tiles.needs_bounds_check
    return score_gradients(
        weights, derivative, d_weights, delta, tile.inputs, tile.indices, wg.captured, wg.site, checks, MASKED
    )
