"""A warpgroup's tile of scores: S = score(Q K^T), with whatever else the site's functions read."""

from ...codegen.contract import ScoreInputs
from ...codegen.helpers import select
from ...common.walk import key_start
from ..primitives.bits import bits_of
from ..primitives.channels import stage_of
from ..primitives.gluon import await_matmuls, gl, jit, warpgroup_mma
from ..primitives.matmuls import ROWS, opaque_to_compiler, widened, zeros
from .state import Counts, Item, Warpgroup


@jit
def start_dots(wg: Warpgroup, item: Item, count: gl.tensor) -> gl.base_value:
    """Starts Q K^T. The tile of K must have come."""
    q = wg.channels.q.tiles(opaque_to_compiler(item.q_slot, count))
    k = wg.channels.k.tiles(wg.channels.k.slot(count))
    dots = zeros(wg.tiles.keys, 32 if wg.tiles.fp8 else 16)
    for n in gl.static_range(len(q)):
        dots = warpgroup_mma(q[n], k[n].permute([1, 0]), dots, use_acc=n > 0, is_async=True)
    return dots


@jit
def start_words(wg: Warpgroup, item: Item, step: gl.tensor, MASKED: gl.constexpr) -> gl.tuple:
    """The loads of a mask that loads. They need no scores, so they can pass while the matmuls start."""
    started = ()
    if MASKED and wg.site.has_words:
        query = item.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, zeros(wg.tiles.keys).type.layout))
        first_key = key_start(step, item.walk, wg.schedule, wg.tiles)
        started = query, first_key, wg.site.word_loads(item.at, query, first_key, wg.captured)
    return started


@jit
def words_of(wg: Warpgroup, item: Item, started: gl.tuple) -> gl.tuple:
    """That mask's bits."""
    return wg.site.words(item.at, *started, wg.captured) if len(started) else ()


@jit
def first_dots(wg: Warpgroup, item: Item, count: gl.tensor) -> gl.tuple:
    """Q K^T for an empty pipeline, where no other matmul can run beside it, and the mask's words."""
    started = start_words(wg, item, gl.to_tensor(0), wg.tiles.any_masked)
    wg.channels.k.await_filled(count)
    dots = start_dots(wg, item, opaque_to_compiler(count, count))
    words = words_of(wg, item, started)
    dots = await_matmuls(0, dots)
    wg.channels.k.release(count)
    return dots, words


@jit
def key_vectors_of(wg: Warpgroup, count: gl.tensor, column: gl.tensor) -> gl.tuple:
    stage = stage_of(count, wg.tiles.stages + 1)
    return [buffer.index(stage).load(column.type.layout)[None, :] for buffer in wg.channels.key_vectors]


@jit
def scores_of(
    wg: Warpgroup, item: Item, dots: gl.tensor, words: gl.tuple, step: gl.tensor, counts: Counts, MASKED: gl.constexpr
) -> gl.tensor:
    """Call `release_staged` once they are no longer needed."""
    site: gl.constexpr = wg.site
    query = item.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, dots.type.layout))
    first_key = key_start(step, item.walk, wg.schedule, wg.tiles)
    column = gl.arange(0, wg.tiles.keys, gl.SliceLayout(0, dots.type.layout))
    bits = bits_of(dots, first_key, words)
    vectors = key_vectors_of(wg, counts.kv, column) if MASKED or site.unmasked_reads_vectors else ()
    staged = ()
    if wg.tiles.staged_stages and (MASKED or site.unmasked_reads_staged):
        channel = wg.channels.staged
        (buffer,) = channel.tiles(channel.await_filled(counts.staged, wg.number))
        staged = widened(channel.load_tile(buffer, dots))
    tile = ScoreInputs(dots, key_bits=bits, key_vectors=vectors, staged=staged)
    if MASKED:
        scores = site.masked(tile, item.at, query[:, None], (first_key + column)[None, :], wg.captured)
    else:
        scores = site.unmasked(tile, item.at, query[:, None], (first_key + column)[None, :], wg.captured)
    return scores


@jit
def release_staged(wg: Warpgroup, counts: Counts, MASKED: gl.constexpr) -> Counts:
    if wg.tiles.staged_stages and (MASKED or wg.site.unmasked_reads_staged):
        wg.channels.staged.release(counts.staged, wg.number)
        counts = Counts(counts.kv, counts.staged + 1)
    return counts


@jit
def after_dropout(wg: Warpgroup, item: Item, weights: gl.tensor, step: gl.tensor, count: gl.tensor) -> gl.tensor:
    if wg.site.has_dropout:
        query = item.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, weights.type.layout))
        column = gl.arange(0, wg.tiles.keys, gl.SliceLayout(0, weights.type.layout))
        key = key_start(step, item.walk, wg.schedule, wg.tiles) + column
        tile = ScoreInputs(weights, key_vectors=key_vectors_of(wg, count, column))
        weights = select(wg.site.dropout_mask(tile, item.at, query[:, None], key[None, :], wg.captured), weights, 0.0)
    return weights
