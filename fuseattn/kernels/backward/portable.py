"""The gradients of K and V, and that of Q, in plain Triton. Each has one writer, so every run gives the same bits.

An operand is (pointer, strides...), and `grid` is (heads, group, padded queries, words of a row, owned tiles).
"""

import triton
import triton.language as tl

from ..portable import load_rows, rows_of
from .rows import load_words
from .scores import differentiated, recomputed
from .walk import plan_walk, share_of, step_start


@triton.jit
def _load_tile(
    operand: tl.tuple, at: tl.tuple, span: tl.tuple, SIZE: tl.constexpr, WIDTH: tl.constexpr, GUARD: tl.constexpr
) -> tl.tensor:
    """The offsets within the tile stay apart from its corner, so that a loop computes them once."""
    first, within, length = span
    offsets = within[:, None].to(tl.int64) * operand[4] + tl.arange(0, WIDTH)[None, :].to(tl.int64) * operand[5]
    return load_rows(rows_of(operand, at, first, first * 0) + offsets, first + within < length, SIZE, GUARD)


@triton.jit
def load_pair(operands: tl.tuple, at: tl.tuple, span: tl.tuple, tiles: tl.constexpr, GUARD: tl.constexpr) -> tl.tuple:
    """Tiles of Q and of the result's gradient, or of K and V. A span is (first row, offsets from there, length)."""
    left = _load_tile(operands[0], at, span, tiles.key_size, tiles.key_width, GUARD)
    return left, _load_tile(operands[1], at, span, tiles.value_size, tiles.value_width, GUARD)


@triton.jit
def _store(
    tile: tl.tensor, target: tl.tuple, at: tl.tuple, position: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> None:
    feature = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows_of(target, at, position[:, None], feature), tile, (position[:, None] < length) & (feature < SIZE))


@triton.jit
def _sweep_queries(
    sums: tl.tuple,
    owned: tl.tuple,
    memory: tl.tuple,
    steps: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    d_k, d_v = sums
    k, v, first_at, key, position = owned
    q, d_out, words, grid, schedule = memory
    guard: tl.constexpr = MASKED and tiles.ragged
    for count in range(steps[0], steps[1]):
        n = tl.cast(count, tl.uint32)
        at = (first_at[0], first_at[1], first_at[2] + (n % tiles.heads).to(tl.int32))
        first = step_start((n // tiles.heads).to(tl.int32), position, schedule, tiles)
        query = first + tl.arange(0, tiles.step)
        q_tile, upstream = load_pair((q, d_out), at, (first, tl.arange(0, tiles.step), captured[0]), tiles, guard)
        numbers = [word[None, :] for word in load_words(words, at, query, grid, site)]
        place = (at, query[None, :], key[:, None])
        dots = tl.dot(k, tl.trans(q_tile), input_precision=tiles.precision)
        weights = recomputed((dots,), numbers, place, captured, site, tiles.ragged, MASKED)
        d_weights = tl.dot(v, tl.trans(upstream), input_precision=tiles.precision)
        kept, d_dots = differentiated(weights, d_weights, numbers[0], (), place, captured, site, tiles.ragged, MASKED)
        d_v = tl.dot(kept.to(upstream.dtype), upstream, d_v, input_precision=tiles.precision)
        d_k = tl.dot(d_dots.to(q_tile.dtype), q_tile, d_k, input_precision=tiles.precision)
    return d_k, d_v


@triton.jit
def fuseattn_backward_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    d_k: tl.tuple,
    d_v: tl.tuple,
    words: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The gradients' third axis runs over the splits. The work for one that is None is dead code."""
    splits = grid[1] // tiles.heads * tiles.query_splits
    split, owner = tl.program_id(0) % splits, tl.program_id(0) // splits // grid[4]
    first = tl.program_id(0) // splits % grid[4] * tiles.owned
    at = (owner // grid[0], owner % grid[0], split // tiles.query_splits * tiles.heads)
    shared = (at[0], at[1], split * 0)
    key = first + tl.arange(0, tiles.owned)
    walk = plan_walk(at, first, (captured[1], captured[0]), schedule, tiles)
    steps = share_of(walk, split % tiles.query_splits, tiles)
    k_tile, v_tile = load_pair((k, v), shared, (first, tl.arange(0, tiles.owned), captured[1]), tiles, tiles.ragged)
    owned, memory = (k_tile, v_tile, at, key, walk[2]), (q, d_out, words, grid, schedule)
    sums = (tl.zeros(k_tile.shape, tl.float32), tl.zeros(v_tile.shape, tl.float32))
    if tiles.masks or tiles.ragged:
        sums = _sweep_queries(sums, owned, memory, steps[:2], captured, site, tiles, True)
    if tiles.scheduled or not tiles.masks:
        sums = _sweep_queries(sums, owned, memory, steps[1:], captured, site, tiles, False)
    if d_k is not None:
        _store(sums[0] * site.factor, d_k, (at[0], at[1], split), key, captured[1], tiles.key_size)
    if d_v is not None:
        _store(sums[1], d_v, (at[0], at[1], split), key, captured[1], tiles.value_size)


@triton.jit
def _sweep_keys(
    d_q: tl.tensor,
    owned: tl.tuple,
    memory: tl.tuple,
    steps: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    q, upstream, numbers, at, query, position = owned
    k, v, schedule = memory
    shared = (at[0], at[1], at[1] * 0)
    guard: tl.constexpr = MASKED and tiles.ragged
    for step in range(steps[0], steps[1]):
        first = step_start(tl.cast(step, tl.int32), position, schedule, tiles)
        key = first + tl.arange(0, tiles.step)
        k_tile, v_tile = load_pair((k, v), shared, (first, tl.arange(0, tiles.step), captured[1]), tiles, guard)
        place = (at, query[:, None], key[None, :])
        dots = tl.dot(q, tl.trans(k_tile), input_precision=tiles.precision)
        weights = recomputed((dots,), numbers, place, captured, site, tiles.ragged, MASKED)
        d_weights = tl.dot(upstream, tl.trans(v_tile), input_precision=tiles.precision)
        d_dots = differentiated(weights, d_weights, numbers[0], (), place, captured, site, tiles.ragged, MASKED)[1]
        d_q = tl.dot(d_dots.to(k_tile.dtype), k_tile, d_q, input_precision=tiles.precision)
    return d_q


@triton.jit
def fuseattn_backward_queries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    d_q: tl.tuple,
    words: tl.tensor,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    heads, groups, query_tiles = grid[0], grid[1], grid[4]
    owner = tl.program_id(0) // query_tiles
    at = (owner // groups // heads, owner // groups % heads, owner % groups)
    first = (query_tiles - 1 - tl.program_id(0) % query_tiles) * tiles.owned
    query = first + tl.arange(0, tiles.owned)
    walk = plan_walk(at, first, (captured[0], captured[1]), schedule, tiles)
    q_tile, upstream = load_pair((q, d_out), at, (first, tl.arange(0, tiles.owned), captured[0]), tiles, tiles.ragged)
    numbers = [word[:, None] for word in load_words(words, at, query, grid, site)]
    owned, memory = (q_tile, upstream, numbers, at, query, walk[2]), (k, v, schedule)
    total = tl.zeros(q_tile.shape, tl.float32)
    if tiles.masks or tiles.ragged:
        total = _sweep_keys(total, owned, memory, (0, walk[0]), captured, site, tiles, True)
    if tiles.scheduled or not tiles.masks:
        total = _sweep_keys(total, owned, memory, walk[:2], captured, site, tiles, False)
    _store(total * site.factor, d_q, at, query, captured[0], tiles.key_size)
