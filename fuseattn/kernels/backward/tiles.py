"""Loads the tiles that the backward kernels in plain Triton multiply."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..common.coordinates import aligned, rows_of
from ..common.rows import load_rows
from ..common.signature import Operand
from ..common.wide_rows import NARROW_HEAD_SIZE, wide_rows
from .arguments import RowGrid


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    d_out: Operand
    row_stats: tl.tensor
    grid: RowGrid


class Span(NamedTuple):
    """The rows of a tile. Its offsets stay apart from its start, so that a loop computes their addresses once."""

    first: tl.tensor
    offsets: tl.tensor
    length: tl.tensor  # of the whole axis


@triton.jit
def tile_pointers(operand: Operand, at: Head, span: Span, WIDTH: tl.constexpr) -> tl.tensor:
    offsets = span.offsets[:, None].to(tl.int64) * aligned(operand.row_stride, operand)
    offsets = offsets + tl.arange(0, WIDTH)[None, :].to(tl.int64) * operand.feature_stride
    return rows_of(operand, at, span.first, span.first * 0) + offsets


@triton.jit
def _load_tile(
    operand: Operand, at: Head, span: Span, SIZE: tl.constexpr, WIDTH: tl.constexpr, GUARD: tl.constexpr
) -> tl.tensor:
    return load_rows(tile_pointers(operand, at, span, WIDTH), span.first + span.offsets < span.length, SIZE, GUARD)


@triton.jit
def load_pair(
    q_or_k: Operand, d_out_or_v: Operand, at: Head, span: Span, tiles: tl.constexpr, GUARD: tl.constexpr
) -> tl.tuple:
    """Tiles of Q and dO, or of K and V. Those of a wide head are fit only for `dot_products`."""
    if tiles.key_size > NARROW_HEAD_SIZE or tiles.value_size > NARROW_HEAD_SIZE:
        left = wide_rows(q_or_k, at, span.first + span.offsets, span.length, tiles.key_size)
        right = wide_rows(d_out_or_v, at, span.first + span.offsets, span.length, tiles.value_size)
    else:
        left = _load_tile(q_or_k, at, span, tiles.key_size, tiles.key_width, GUARD)
        right = _load_tile(d_out_or_v, at, span, tiles.value_size, tiles.value_width, GUARD)
    return left, right
