"""Stores a warpgroup's half of the result, or of the partial state that the merge will take."""

import triton.language as tl

from ...common.signature import Operand
from ...common.softmax import Softmax
from ...portable.decode.arguments import Partial
from ...portable.decode.kernel import Results, store_part, store_statistics
from ...portable.decode.stream_k import Segment, packed_rows
from ..primitives.gluon import barrier, gl, jit
from ..primitives.matmuls import ROWS
from .state import BY_PANEL, Program


@jit
def _on_16_bytes(pointer: gl.tensor) -> gl.tensor:
    return tl.multiple_of((pointer.to(gl.int64) & -16).to(pointer.dtype), 16)


@jit
def _store(program: Program, segment: Segment, state: Softmax, FIRST: gl.constexpr) -> None:
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, BY_PANEL))[:, None], program.tiles)
    feature = FIRST + gl.arange(0, state.weighted.shape[1], gl.SliceLayout(0, BY_PANEL))[None, :]
    out, row_out, partial, grid = program.results
    # Triton 3.6 hands the follower its arguments without their alignment, and it would store element by element.
    if program.tiles.aligned_result:
        strides = out.batch_stride, out.head_stride, out.group_stride, out.row_stride
        out = Operand(_on_16_bytes(out.pointer), *strides, feature_stride=1, in_eights=1)
    if program.tiles.merge_parts:
        partial = Partial(_on_16_bytes(partial.weighted), partial.max_and_sum, partial.first_and_last)
    results = Results(out, row_out, partial, grid)
    store_part(state, results, at, query, feature, segment.part, program.batch.captured, program.site, program.tiles)


@jit
def store_half(program: Program, segment: Segment, state: Softmax, W: gl.constexpr) -> None:
    """Through its half of the queries' buffer, in two pieces, so that each store fills whole lines of the cache."""
    if W == 0:
        at, query = packed_rows(segment, gl.arange(0, ROWS, state.row_max.type.layout), program.tiles)
        store_statistics(state, program.results, at, query, segment.part, program.batch.captured, program.tiles)
    queries = program.queries.right if W else program.queries.left
    width: gl.constexpr = queries.shape[1] // 2
    buffer = queries._reinterpret(gl.float32, [ROWS, width], gl.NVMMASharedLayout(128, 32, 2))
    row_max = gl.convert_layout(state.row_max, gl.SliceLayout(1, BY_PANEL))[:, None]
    row_sum = gl.convert_layout(state.row_sum, gl.SliceLayout(1, BY_PANEL))[:, None]
    pieces = gl.split(state.weighted.reshape([ROWS, 2, width]).permute([0, 2, 1]))
    for n in gl.static_range(2):
        barrier()
        buffer.store(pieces[n])
        barrier()
        _store(program, segment, Softmax(buffer.load(BY_PANEL), row_max, row_sum), (2 * W + n) * width)
    barrier()
