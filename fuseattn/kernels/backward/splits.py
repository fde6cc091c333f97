"""Sums the float32 parts of dK and dV that several programs left for one tile of keys."""

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..common.coordinates import rows_of
from ..common.signature import Operand
from .arguments import SplitGrid


@triton.jit
def _sum_parts(
    parts: Operand, gradient: Operand, grid: SplitGrid, size: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    owner, key = tl.program_id(0) // grid.tiles, tl.program_id(0) % grid.tiles * ROWS + tl.arange(0, ROWS)[:, None]
    at, feature = Head(owner // grid.heads, owner % grid.heads, owner * 0), tl.arange(0, WIDTH)[None, :]
    inside, pointers = (key < grid.keys) & (feature < size), rows_of(parts, at, key, feature)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for _ in tl.range(grid.splits, loop_unroll_factor=4):
        total += tl.load(pointers, inside, 0.0)
        pointers += parts.group_stride
    tl.store(rows_of(gradient, at, key, feature), total, inside)


@triton.jit
def fuseattn_backward_sum_splits(
    k_parts: tl.tuple,
    d_k: tl.tuple,
    v_parts: tl.tuple,
    d_v: tl.tuple,
    grid: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The parts' group axis runs over the splits. A gradient that is not wanted is None."""
    grid = SplitGrid(*grid)
    if d_k is not None:
        _sum_parts(Operand(*k_parts), Operand(*d_k), grid, grid.key_size, ROWS, WIDTH)
    if d_v is not None:
        _sum_parts(Operand(*v_parts), Operand(*d_v), grid, grid.value_size, ROWS, WIDTH)
