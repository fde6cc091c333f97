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

from ..codegen.contract import Head, ScoreInputs
from ..common.coordinates import KV_LEN, Q_LEN, kv_head, rows_of
from ..common.matmul import dot_products
from ..common.signature import Operand
from .arguments import LearnedWork, RowGrid
from .row_stats import as_columns, load_row_stats
from .scores import Indices, recompute_weights, score_gradients
from .tiles import Inputs, Span, load_pair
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
def _head(number: tl.tensor, batches: tl.tensor, heads: tl.tensor, groups: tl.tensor) -> Head:
    """An axis of size one is a constant, so the compiler sees which loads a loop over the others leaves alone."""
    return Head(number // groups // heads % batches, number // groups % heads, number % groups)


@triton.jit
def _tile_gradient(
    inputs: Inputs,
    at: Head,
    first_query: tl.tensor,
    first_key: tl.tensor,
    loaded: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tensor:
    checks: tl.constexpr = tiles.needs_bounds_check
    rows, columns = tl.arange(0, tiles.rows), tl.arange(0, tiles.keys)
    query, key = first_query + rows, first_key + columns
    q, d_out = load_pair(inputs.q, inputs.d_out, at, Span(first_query, rows, captured[Q_LEN]), tiles, checks)
    k, v = load_pair(inputs.k, inputs.v, kv_head(at), Span(first_key, columns, captured[KV_LEN]), tiles, checks)
    stats = as_columns(load_row_stats(inputs.row_stats, at, query, inputs.grid))
    indices = Indices(at, query[:, None], key[None, :])
    tile = ScoreInputs(dot_products(q, k, None, tiles.precision), source=loaded)
    weights, derivative = recompute_weights(tile, stats, indices, captured, site, checks, True)
    d_weights = dot_products(d_out, v, None, tiles.precision)
    _, gradient = score_gradients(
        weights, derivative, d_weights, stats.delta, None, indices, captured, site, checks, True
    )
    return gradient


@triton.jit(do_not_specialize=["first_line"])
def fuseattn_backward_learned(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    row_stats: tl.tensor,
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
    """`classes` is an `Operand` whose rows and features are the schedule's tiles of queries and of keys."""
    inputs = Inputs(Operand(*q), Operand(*k), Operand(*v), Operand(*d_out), row_stats, RowGrid(*grid))
    work = LearnedWork(*work)
    lines, splits = work.lines, work.splits
    line, rest = first_line + tl.program_id(0) % lines, tl.program_id(0) // lines
    split, own = rest % splits, _head(rest // splits, work.read_batches, work.read_heads, work.read_groups)
    query_tiles = (captured[Q_LEN] + tiles.rows - 1) // tiles.rows
    key_tiles = (captured[KV_LEN] + tiles.keys - 1) // tiles.keys
    row, column, length = _line(line, query_tiles, key_tiles, tiles)
    steps = length * work.summed_batches * work.summed_heads * work.summed_groups
    share = (steps + splits - 1) // splits
    within = tl.arange(0, tiles.rows)[:, None]
    queries, keys = row * tiles.rows + within, column * tiles.keys + tl.arange(0, tiles.keys)[None, :]
    total = tl.zeros([tiles.rows, tiles.keys], tl.float32)
    loaded = site.source(own, queries, keys, captured) if tiles.line == "matrix" or tiles.line == "distance" else total
    for step in tl.range(split * share, tl.minimum(split * share + share, steps), num_stages=tiles.stages):
        n = tl.cast(step, tl.int32)
        other = _head(n // length, work.summed_batches, work.summed_heads, work.summed_groups)
        at = Head(own.batch + other.batch, own.head + other.head, own.group + other.group)
        first_query = (row if tiles.line == "query" else row + n % length) * tiles.rows
        first_key = (column if tiles.line == "key" else column + n % length) * tiles.keys
        if not tiles.scheduled:  # noqa: SIM114
            total += _tile_gradient(inputs, at, first_query, first_key, loaded, captured, site, tiles)
        elif tl.load(rows_of(Operand(*classes), at, first_query // SCHEDULE_TILE, first_key // SCHEDULE_TILE)) != 0:
            total += _tile_gradient(inputs, at, first_query, first_key, loaded, captured, site, tiles)
    total *= site.factor
    target = Operand(Operand(*target).pointer + split.to(tl.int64) * split_stride, *target[1:])
    if tiles.line == "matrix":
        pointers = rows_of(target, own, queries - first_line // key_tiles * tiles.rows, keys)
        tl.store(pointers, total, (queries < captured[Q_LEN]) & (keys < captured[KV_LEN]))
    elif tiles.line == "distance":
        distance = keys - queries + (captured[Q_LEN] - 1)
        tl.store(rows_of(target, own, within, distance), total, (queries < captured[Q_LEN]) & (keys < captured[KV_LEN]))
    elif tiles.line == "query":
        tl.store(
            rows_of(target, own, queries, queries * 0), tl.sum(total, 1, keep_dims=True), queries < captured[Q_LEN]
        )
    else:
        tl.store(rows_of(target, own, keys * 0, keys), tl.sum(total, 0, keep_dims=True), keys < captured[KV_LEN])
