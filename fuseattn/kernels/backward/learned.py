"""The gradient of one load in the score, such as a bias, a table or a slope.

A program sums tiles of the gradient in registers, over the heads that the load ignores and along a line of tiles that
all read it alike. So no two programs write the same number.

| `tiles.line` | The load reads | The line | What is stored |
|---|---|---|---|
| "matrix" | the query and the key | one tile | the tile |
| "distance" | their difference | a diagonal | the tile, each row moved so that columns are distances |
| "query" | the query | a row | its sum over the keys |
| "key" | the key, or neither | a column | its sum over the queries |
"""

import triton
import triton.language as tl

from ..portable import rows_of
from .portable import load_pair
from .rows import load_words
from .scores import differentiated, recomputed
from .walk import SCHEDULE_TILE


@triton.jit
def _line(line: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    """Its first tile of queries and of keys, and its length."""
    if tiles.line == "matrix":
        found = (line // key_tiles, line % key_tiles, 1)
    elif tiles.line == "distance":
        row, column = tl.maximum(query_tiles - 1 - line, 0), tl.maximum(line - (query_tiles - 1), 0)
        found = (row, column, tl.minimum(query_tiles - row, key_tiles - column))
    elif tiles.line == "query":
        found = (line, line * 0, key_tiles)
    else:
        found = (line * 0, line, query_tiles)
    return found


@triton.jit
def _owner(number: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """An axis of size one is a constant, so the compiler sees which loads a loop over the others leaves alone."""
    return number // sizes[2] // sizes[1] % sizes[0], number // sizes[2] % sizes[1], number % sizes[2]


@triton.jit
def _tile(
    operands: tl.tuple,
    at: tl.tuple,
    corner: tl.tuple,
    loaded: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tensor:
    q, k, v, d_out, words, grid = operands
    rows, columns = tl.arange(0, tiles.rows), tl.arange(0, tiles.keys)
    query, key = corner[0] + rows, corner[1] + columns
    q_tile, upstream = load_pair((q, d_out), at, (corner[0], rows, captured[0]), tiles, tiles.ragged)
    k_tile, v_tile = load_pair(
        (k, v), (at[0], at[1], at[1] * 0), (corner[1], columns, captured[1]), tiles, tiles.ragged
    )
    numbers = [word[:, None] for word in load_words(words, at, query, grid, site)]
    place = (at, query[:, None], key[None, :])
    dots = tl.dot(q_tile, tl.trans(k_tile), input_precision=tiles.precision)
    weights = recomputed((dots, loaded), numbers, place, captured, site, tiles.ragged, True)
    d_weights = tl.dot(upstream, tl.trans(v_tile), input_precision=tiles.precision)
    return differentiated(weights, d_weights, numbers[0], (), place, captured, site, tiles.ragged, True)[1]


@triton.jit(do_not_specialize=["first_line"])
def fuseattn_backward_learned(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    words: tl.tensor,
    grid: tl.tuple,
    target: tl.tuple,
    split_stride: tl.tensor,
    work: tl.tuple,
    first_line: tl.tensor,
    captured: tl.tuple,
    classes: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`work` is the batch, head and group that the load reads, those that it ignores, the lines and the splits."""
    read, ignored, lines, splits = work[:3], work[3:6], work[6], work[7]
    operands = (q, k, v, d_out, words, grid)
    line, rest = first_line + tl.program_id(0) % lines, tl.program_id(0) // lines
    split, own = rest % splits, _owner(rest // splits, read)
    query_tiles, key_tiles = (captured[0] + tiles.rows - 1) // tiles.rows, (captured[1] + tiles.keys - 1) // tiles.keys
    row, column, length = _line(line, query_tiles, key_tiles, tiles)
    steps = length * ignored[0] * ignored[1] * ignored[2]
    share = (steps + splits - 1) // splits
    within = tl.arange(0, tiles.rows)[:, None]
    queries, keys = row * tiles.rows + within, column * tiles.keys + tl.arange(0, tiles.keys)[None, :]
    total = tl.zeros([tiles.rows, tiles.keys], tl.float32)
    loaded = site.source(own, queries, keys, captured) if tiles.line == "matrix" or tiles.line == "distance" else total
    for step in tl.range(split * share, tl.minimum(split * share + share, steps), num_stages=tiles.stages):
        n = tl.cast(step, tl.int32)
        other = _owner(n // length, ignored)
        at = (own[0] + other[0], own[1] + other[1], own[2] + other[2])
        first_query = (row if tiles.line == "query" else row + n % length) * tiles.rows
        first_key = (column if tiles.line == "key" else column + n % length) * tiles.keys
        if not tiles.scheduled:  # noqa: SIM114
            total += _tile(operands, at, (first_query, first_key), loaded, captured, site, tiles)
        elif tl.load(rows_of(classes, at, first_query // SCHEDULE_TILE, first_key // SCHEDULE_TILE)) != 0:
            total += _tile(operands, at, (first_query, first_key), loaded, captured, site, tiles)
    total *= site.factor
    target = (target[0] + split.to(tl.int64) * split_stride,) + target[1:]
    if tiles.line == "matrix":
        pointers = rows_of(target, own, queries - first_line // key_tiles * tiles.rows, keys)
        tl.store(pointers, total, (queries < captured[0]) & (keys < captured[1]))
    elif tiles.line == "distance":
        distance = keys - queries + (captured[0] - 1)
        tl.store(rows_of(target, own, within, distance), total, (queries < captured[0]) & (keys < captured[1]))
    elif tiles.line == "query":
        tl.store(rows_of(target, own, queries, queries * 0), tl.sum(total, 1, keep_dims=True), queries < captured[0])
    else:
        tl.store(rows_of(target, own, keys * 0, keys), tl.sum(total, 0, keep_dims=True), keys < captured[1])
