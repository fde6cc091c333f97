"""`dq_accum`: the float32 sums of dQ, to which the programs of all tiles of keys add.

It is shaped (batch, head, group, padded query, padded feature), but holds squares of 64 queries by 64 features, each in
the order in which a kernel's threads hold it. In a square, a query is `16 a + 8 b + c` and a feature `8 d + 2 e + f`:

| The kernel | Outermost first | So that |
|---|---|---|
| Hopper's | d, a, c, e, b, f | A thread gives 16 bytes at once |
| The portable one | d, a, b, f, c, e | A warp gives 128 bytes at once, four from each thread |
"""

import triton
import triton.language as tl

from ..codegen.contract import Head
from ..codegen.helpers import INTERPRETING
from ..common.coordinates import aligned, head_of, rows_of
from ..common.signature import Operand
from .arguments import QueryShape, RowGrid


@triton.jit
def _place_of_query(query: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (query >> 6) * (64 * WIDTH) + (query & 56) * 8 + (query & 7) * 4


@triton.jit
def add_by_atomics(dq_accum: tl.tensor, d_q: tl.tensor, at: Head, first_query: tl.tensor, grid: RowGrid) -> None:
    """In the portable kernel's order. `first_query` is a multiple of the tile's height."""
    width: tl.constexpr = d_q.shape[1]
    owner = (at.batch.to(tl.int64) * grid.heads + at.head) * grid.groups + at.group
    start = dq_accum + (owner * grid.padded_queries * width + _place_of_query(first_query.to(tl.int64), width))
    feature = tl.arange(0, width)[None, :]
    pointers = start + _place_of_query(tl.arange(0, d_q.shape[0]), width)[:, None]
    pointers += (feature >> 3) * 512 + (feature & 1) * 32 + (feature >> 1 & 3)
    if INTERPRETING:
        tl.atomic_add(pointers, d_q, sem="relaxed")
    else:  # `atomic_add` would first pass the tile through shared memory
        code: tl.constexpr = "red.relaxed.gpu.global.add.f32 [$1], $2; // $0"
        tl.inline_asm_elementwise(code, "=r,l,f", [pointers.to(tl.int64), d_q], tl.int32, False, 1)


@triton.jit
def fuseattn_backward_narrow(
    dq_accum: tl.tensor,
    d_q: tl.tuple,
    grid: tl.tuple,
    shape: tl.tuple,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    OF_HOPPER: tl.constexpr,
) -> None:
    """Turns a square into dQ."""
    d_q, grid, shape = Operand(*d_q), RowGrid(*grid), QueryShape(*shape)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last heads are still in the L2 cache
    row = block // (WIDTH // 64)
    at = head_of(row // (grid.padded_queries // 64), grid.heads, grid.groups)
    square = tl.load(dq_accum + block.to(tl.int64) * 4096 + tl.arange(0, 4096)) * factor
    square = square.to(d_q.pointer.dtype.element_ty)
    if OF_HOPPER:
        square = square.reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([64, 64])
    else:
        square = square.reshape([8, 4, 2, 2, 8, 4]).permute([1, 2, 4, 0, 5, 3]).reshape([64, 64])
    query = row % (grid.padded_queries // 64) * 64 + tl.arange(0, 64)[:, None]
    feature = block % (WIDTH // 64) * 64 + tl.arange(0, 64)[None, :]
    inside = (query < shape.queries) & (feature < aligned(shape.features, d_q))
    tl.store(rows_of(d_q, at, query, feature), square, inside)
