"""Tiled prefill with K and V by TMA. `common/softmax.py` has the equations.

An exact step rescales the accumulator, which on Blackwell means a trip from tensor memory to the registers and back.
FlashAttention-4 skips that unless a maximum has grown past a threshold. Triton cannot specialise a loop that branches,
so here that test is made once, at the end: see `common/lazy_walk.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head, ScoreInputs
from ..common import lazy_walk, softmax
from ..common.coordinates import Q_LEN, head_of
from ..common.signature import Grid, Operand, ScheduleTable
from ..common.softmax import Softmax
from ..common.walk import key_start, plan_walk
from ..portable.prefill.kernel import load_queries, no_keys_yet, store_results
from .polynomial import partly_by_cubic


class Work(NamedTuple):
    """What stays the same as a tile of queries walks through the keys."""

    q: tl.tensor
    k: tl.tensor_descriptor
    v: tl.tensor_descriptor
    schedule: ScheduleTable
    walk: tl.tuple
    at: Head
    query: tl.tensor


@triton.jit
def _fetch(operand: tl.tensor_descriptor, at: Head, start: tl.tensor) -> tl.tensor:
    """With zeros past the last key and the last feature."""
    tile = operand.load([at.batch, at.head, 0, start, 0])
    return tile.reshape([tile.shape[3], tile.shape[4]])


@triton.jit
def _for_the_softmax_warps(x: tl.tensor) -> tl.tensor:
    """Triton 3.6 gives them all that leads to an exp2 or to inline PTX, and fails on weights that end otherwise."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _step(
    state: Softmax,
    work: Work,
    step: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
    LAZY: tl.constexpr,
) -> Softmax:
    start = key_start(step, work.walk, work.schedule, tiles)
    at, query, key = work.at, work.query[:, None], (start + tl.arange(0, tiles.keys))[None, :]
    dots = ScoreInputs(tl.dot(work.q, tl.trans(_fetch(work.k, at, start))))
    scores = site.masked(dots, at, query, key, captured) if MASKED else site.unmasked(dots, at, query, key, captured)
    weighted, row_max, row_sum = state
    if site.has_softmax:
        if not LAZY:
            row_max = softmax.maximum_with(scores, state.row_max, site, MASKED)
            decay = softmax.decay_between(state.row_max, row_max)
            weighted, row_sum = weighted * decay[:, None], row_sum * decay
        exponents = softmax.exponents_below(scores, row_max, site, MASKED)
        # A mask keeps the ordinary cores busy enough.
        weights = partly_by_cubic(exponents) if tiles.polynomial and not MASKED else tl.exp2(exponents)
    else:
        weights, row_max = scores, tl.zeros_like(row_max)
    row_sum += tl.sum(_for_the_softmax_warps(weights) if tiles.specialised else weights, 1)
    if site.has_dropout:
        weights = tl.where(site.dropout_mask(None, at, query, key, captured), weights, 0.0)
    values = _fetch(work.v, at, start)
    return Softmax(tl.dot(weights.to(values.dtype), values, weighted), row_max, row_sum)


@triton.jit
def _sweep(
    state: Softmax, work: Work, first: tl.tensor, captured: tl.tuple, site: tl.constexpr, tiles: tl.constexpr
) -> Softmax:
    """The walk from that step on."""
    for step in tl.range(first, work.walk.masked_steps, warp_specialize=tiles.specialised):
        state = _step(state, work, step, captured, site, tiles, True, tiles.lazy)
    for step in tl.range(tl.maximum(first, work.walk.masked_steps), work.walk.steps, warp_specialize=tiles.specialised):
        state = _step(state, work, step, captured, site, tiles, False, tiles.lazy)
    return state


@triton.jit
def _walk_lazily(work: Work, captured: tl.tuple, site: tl.constexpr, tiles: tl.constexpr) -> Softmax:
    state = _step(no_keys_yet(tiles), work, 0, captured, site, tiles, True, False)
    state = _sweep(lazy_walk.after_first_step(state), work, 1, captured, site, tiles)
    if lazy_walk.is_spoilt(state, work.query < captured[Q_LEN], work.v.dtype):
        state = no_keys_yet(tiles)
        # Not specialised: Triton needs the same warps for each such loop, and an exact one takes four more.
        for step in tl.range(work.walk.steps, num_stages=1):
            state = _step(state, work, step, captured, site, tiles, True, False)
    return state


@triton.jit
def fuseattn_blackwell_prefill(
    q: tl.tuple,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tuple,
    row_out: tl.tuple,
    grid: tl.tuple,
    captured: tl.tuple,
    schedule: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    q, out, row_out = Operand(*q), Operand(*out), Operand(*row_out)
    grid, schedule = Grid(*grid), ScheduleTable(*schedule)
    at = head_of(tl.program_id(0) // grid.tiles, grid.heads, grid.groups)
    first = (grid.tiles - 1 - tl.program_id(0) % grid.tiles) * tiles.rows  # late queries tend to see more keys
    query = first + tl.arange(0, tiles.rows)
    walk = plan_walk(at, first, tl.minimum(first + tiles.rows, captured[Q_LEN]) - 1, captured, schedule, site, tiles)
    work = Work(load_queries(q, at, query, captured, site, tiles).for_keys, k, v, schedule, walk, at, query)
    if tiles.lazy:
        state = _walk_lazily(work, captured, site, tiles)
    else:
        state = _sweep(no_keys_yet(tiles), work, 0, captured, site, tiles)
    feature = tl.arange(0, tiles.value_width)[None, :]
    store_results(softmax.as_columns(state), out, row_out, at, query[:, None], feature, captured, site)
