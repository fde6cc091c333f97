"""Stores a function of the dot products. Writing it takes longer than computing it, so no tile is skipped."""

import triton
import triton.language as tl

from ...codegen.contract import ScoreInputs
from ...common.coordinates import KV_LEN, Q_LEN, head_of, kv_head, rows_of
from ...common.matmul import dot_products
from ...common.rows import load_rows
from ...common.signature import Grid, Operand
from ...common.wide_rows import NARROW_HEAD_SIZE, wide_rows
from ..prefill.kernel import load_queries


@triton.jit
def fuseattn_weights(
    q: tl.tuple,
    k: tl.tuple,
    out: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The programs along the grid's second axis take turns at the tiles of keys."""
    q, k, out, grid = Operand(*q), Operand(*k), Operand(*out), Grid(*grid)
    at = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups)
    query = tl.program_id(0) % grid.tiles * tiles.rows + tl.arange(0, tiles.rows)
    is_wide: tl.constexpr = tiles.key_size > NARROW_HEAD_SIZE
    if is_wide:
        queries = wide_rows(q, at, query, captured[Q_LEN], tiles.key_size)
    else:
        queries = load_queries(q, at, query, captured, site, tiles).for_keys
    query, feature = query[:, None], tl.arange(0, tiles.key_width)[None, :]
    for tile in range(tl.program_id(1), (captured[KV_LEN] + tiles.keys - 1) // tiles.keys, tl.num_programs(1)):
        key = tile * tiles.keys + tl.arange(0, tiles.keys)
        exists = key < captured[KV_LEN]
        if is_wide:
            keys = wide_rows(k, kv_head(at), key, captured[KV_LEN], tiles.key_size)
        else:
            pointers = rows_of(k, kv_head(at), key[:, None], feature)
            keys = load_rows(pointers, exists, tiles.key_size, tiles.needs_bounds_check)
        dots = dot_products(queries, keys, None, tiles.precision)
        weights = site.masked(ScoreInputs(dots), at, query, key[None, :], captured)
        tl.store(rows_of(out, at, query, key[None, :]), weights, (query < captured[Q_LEN]) & exists[None, :])
