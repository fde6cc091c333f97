"""A computing warpgroup whose matmuls take FP8. Its pipeline is that of `forward/steps.py`, with two differences.

Each row of a tile of weights is quantized against its own maximum, so that faint keys keep their precision. And each
tile's product is summed apart and then added in float32, since these matmuls keep only about 14 bits of a running sum.

    tile_max  = rowmax(S)
    quantized = 448 * exp(S - tile_max)
    scale     = exp(tile_max - row_max) / 448         so that P = scale * quantized
    weighted += scale * v_scale * (quantized V)
    row_sum  += scale * rowsum(quantized)
"""

from typing import NamedTuple

from ...common.softmax import LOWEST, Softmax, decay_between
from ..forward.items import mailbox_of, store_item, take_item
from ..forward.pingpong import await_pingpong_barrier, end_pingpong, signal_pingpong_barrier, start_pingpong
from ..forward.scores import first_dots, key_vectors_of, release_staged, scores_of, start_dots, start_words, words_of
from ..forward.state import Counts, Item, Warpgroup, first_unmasked_step, next_tile
from ..forward.steps import await_values
from ..primitives.gluon import await_matmuls, gl, jit, tma, warpgroup_mma
from ..primitives.matmuls import by_row, opaque_to_compiler, zeros
from ..primitives.softmax import any_above, rescaled, thread_sums
from .scales import query_scales, tile_scales
from .weights import LARGEST_BITS, LARGEST_WEIGHT, PER_DOUBLING, bits_of, bits_of_scaled, pack, row_maxima, unpack

_SLACK = gl.constexpr(16.0)  # how far a lazy softmax lets a score pass `row_max`


class _Weights(NamedTuple):
    """A tile's P, which is yet to meet its V."""

    packed: gl.tensor
    scale: gl.tensor  # for each row
    v_scale: gl.tensor


class _Pipeline(NamedTuple):
    """The state between two steps."""

    counts: Counts  # of the latest tile of K and V, and of the next staged one
    weights: _Weights  # of that tile
    softmax: Softmax  # of the tiles before it, except that with `site.scales_weights` the sum includes it


@jit
def _start_product(packed: gl.tensor, transposed: gl.shared_memory_descriptor) -> gl.base_value:
    product = zeros(transposed.shape[0], 32)
    return warpgroup_mma(unpack(packed, product), transposed.permute([1, 0]), product, use_acc=False, is_async=True)


@jit
def _start_values(wg: Warpgroup, weights: _Weights, count: gl.tensor) -> gl.tuple:
    """Starts quantized V and, unless `_quantize` has taken it, rowsum(quantized)."""
    (v,) = wg.channels.v.tiles(wg.channels.v.await_filled(count))
    pending = (_start_product(weights.packed, v),)
    if not wg.site.scales_weights:
        pending += (_start_product(weights.packed, wg.fp8.summing_matrix.index(opaque_to_compiler(0, count))),)
    return pending


@jit
def _with_products(wg: Warpgroup, pipeline: _Pipeline, products: gl.tuple) -> Softmax:
    """Adds the results of `_start_values`."""
    chunks, row_max, row_sum = pipeline.softmax
    (weighted,) = chunks
    weights = pipeline.weights
    if wg.site.scales_weights:
        (values,) = products
    else:
        values, sums = products
        row_sum += sums * by_row(weights.scale, row_sum)
    return Softmax((weighted + values * by_row(weights.scale * weights.v_scale, weighted),), row_max, row_sum)


@jit
def _weight_bits(
    wg: Warpgroup,
    item: Item,
    dots: gl.tensor,
    words: gl.tuple,
    qk_scale: gl.tensor,
    step: gl.tensor,
    counts: Counts,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """The bits of the quantized weights, and `tile_max`.

    Where the site only scales and hides its scores, `qk_scale` joins a later product, and costs nothing.
    """
    scale: gl.constexpr = wg.site.masked_scale if MASKED else wg.site.unmasked_scale
    proportional: gl.constexpr = wg.site.masked_proportional if MASKED else wg.site.unmasked_proportional
    scores = scores_of(wg, item, dots if proportional else dots * qk_scale[:, None], words, step, counts, MASKED)
    tile_max = row_maxima(scores)
    if scale is None:
        bits = bits_of(scores, tile_max)
    else:
        factor = qk_scale * scale if proportional else gl.full(tile_max.shape, scale, gl.float32, tile_max.type.layout)
        bits = bits_of_scaled(scores, tile_max, factor)
        tile_max = gl.where(tile_max > LOWEST, tile_max * factor, LOWEST)
    return bits, tile_max


@jit
def _quantize(
    wg: Warpgroup, state: Softmax, bits: gl.tensor, tile_max: gl.tensor, v_scale: gl.tensor, counts: Counts
) -> _Pipeline:
    """Ends a step."""
    largest = decay_between(tile_max, state.row_max)  # of each row of P
    row_sum = state.row_sum
    if wg.site.scales_weights:  # V has a scale for each key. It joins the weights, which are first summed without it
        relative = gl.exp2(bits * (1 / PER_DOUBLING) - LARGEST_BITS / PER_DOUBLING)
        row_sum += thread_sums(relative) * by_row(largest, row_sum)
        column = gl.arange(0, wg.tiles.keys, gl.SliceLayout(0, bits.type.layout))
        log2_v_scales = key_vectors_of(wg, counts.kv, column)[0]
        bits += log2_v_scales * PER_DOUBLING
    weights = _Weights(pack(bits), largest * (1 / LARGEST_WEIGHT), v_scale)
    return _Pipeline(counts, weights, Softmax(state.weighted, state.row_max, row_sum))


@jit
def _first_step(wg: Warpgroup, item: Item, q_scales: gl.tensor, counts: Counts) -> _Pipeline:
    masked: gl.constexpr = wg.tiles.any_masked
    step = gl.to_tensor(0)
    k_scale, v_scale = tile_scales(wg, item, step)
    dots, words = first_dots(wg, item, counts.kv)
    bits, tile_max = _weight_bits(wg, item, dots, words, q_scales * k_scale, step, counts, masked)
    counts = release_staged(wg, counts, masked)
    row_sum = thread_sums(zeros(wg.tiles.keys, 32)) if wg.site.scales_weights else zeros(8, 32)
    weighted = zeros(wg.channels.v.buffers[0].shape[-2], 32)
    return _quantize(wg, Softmax((weighted,), tile_max, row_sum), bits, tile_max, v_scale, counts)


@jit
def _step(
    wg: Warpgroup, item: Item, q_scales: gl.tensor, pipeline: _Pipeline, step: gl.tensor, MASKED: gl.constexpr
) -> _Pipeline:
    k_scale, v_scale = tile_scales(wg, item, step)
    previous, counts = pipeline.counts.kv, next_tile(pipeline.counts)
    started = start_words(wg, item, step, MASKED)
    wg.channels.k.await_filled(counts.kv)
    await_pingpong_barrier(wg)
    dots = start_dots(wg, item, counts.kv)
    products = _start_values(wg, pipeline.weights, previous)
    signal_pingpong_barrier(wg)
    words = words_of(wg, item, started)
    dots = await_matmuls(len(products), dots)
    wg.channels.k.release(counts.kv)
    bits, tile_max = _weight_bits(wg, item, dots, words, q_scales * k_scale, step, counts, MASKED)
    tile_max, products = await_values(wg.channels.v, previous, tile_max, products)
    counts = release_staged(wg, counts, MASKED)
    state = _with_products(wg, pipeline, products)
    if any_above(tile_max - state.row_max, _SLACK if wg.tiles.lazy else 0.0):  # each warp decides for itself
        new_max = gl.maximum(state.row_max, tile_max)
        state = rescaled(state, decay_between(state.row_max, new_max), new_max)
    return _quantize(wg, state, bits, tile_max, v_scale, counts)


@jit
def _last_step(wg: Warpgroup, pipeline: _Pipeline) -> Softmax:
    count = pipeline.counts.kv
    products = _start_values(wg, pipeline.weights, opaque_to_compiler(count, count))
    _, products = await_matmuls(0, pipeline.softmax.row_max, products)
    wg.channels.v.release(count)
    return _with_products(wg, pipeline, products)


@jit
def compute_in_fp8(wg: Warpgroup) -> None:
    start_pingpong(wg)
    item_count = gl.to_tensor(0)
    counts = Counts(item_count, item_count)
    item = take_item(wg, item_count)
    while item.walk.steps > 0:
        q_scales = query_scales(wg, item)
        pipeline = _first_step(wg, item, q_scales, counts)
        first_unmasked = first_unmasked_step(item)
        if wg.tiles.any_masked:
            for step in range(1, first_unmasked):
                pipeline = _step(wg, item, q_scales, pipeline, step, True)
        if wg.tiles.any_full:
            for step in range(first_unmasked, item.walk.steps):
                pipeline = _step(wg, item, q_scales, pipeline, step, False)
        wg.channels.q.release_slot(item.q_slot)
        store_item(wg, _last_step(wg, pipeline), mailbox_of(wg, item_count))
        counts = next_tile(pipeline.counts)
        item_count += 1
        item = take_item(wg, item_count)
    end_pingpong(wg)
    tma.store_wait(0)
