"""Stores q[i] . k[first + j - i] at (i, j). A tile takes every eighth query, so its rows shift by whole vectors."""

import triton
import triton.language as tl

from ...common.coordinates import head_of, kv_head, rows_of
from ...common.matmul import dot_products
from ...common.rows import load_rows
from ...common.signature import Grid, Operand
from ...common.wide_rows import NARROW_HEAD_SIZE, wide_rows
from .arguments import PERIOD, Extents

_PERIOD = tl.constexpr(PERIOD)


@triton.jit
def fuseattn_shifted_products(
    q: tl.tuple, k: tl.tuple, out: tl.tuple, grid: tl.tuple, extents: tl.tuple, tiles: tl.constexpr
) -> None:
    q, k, out, grid, extents = Operand(*q), Operand(*k), Operand(*out), Grid(*grid), Extents(*extents)
    at, tile = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups), tl.program_id(0) % grid.tiles
    first_query, shift = tile // _PERIOD * _PERIOD * tiles.rows + tile % _PERIOD, tl.arange(0, tiles.rows) * _PERIOD
    query, feature = first_query + shift, tl.arange(0, tiles.width)[None, :]
    exists = query < extents.queries
    if tiles.size > NARROW_HEAD_SIZE:
        queries = wide_rows(q, at, query, extents.queries, tiles.size)
    else:
        queries = load_rows(rows_of(q, at, query[:, None], feature), exists, tiles.size, True)
    for step in range((extents.columns + _PERIOD * tiles.rows + tiles.keys - 1) // tiles.keys):
        column = step * tiles.keys - _PERIOD * tiles.rows + tl.arange(0, tiles.keys)  # for the first query
        key = extents.first + column - first_query
        key = tl.where(key < 0, extents.keys, key)
        if tiles.size > NARROW_HEAD_SIZE:
            keys = wide_rows(k, kv_head(at), key, extents.keys, tiles.size)
        else:
            keys = load_rows(rows_of(k, kv_head(at), key[:, None], feature), key < extents.keys, tiles.size, True)
        dots = dot_products(queries, keys, None, tiles.precision)
        shifted = tl.multiple_of(column[None, :] + shift[:, None], [1, _PERIOD])
        inside = exists[:, None] & (shifted >= 0) & (shifted < extents.columns)
        tl.store(rows_of(out, at, query[:, None], shifted), dots, inside)
