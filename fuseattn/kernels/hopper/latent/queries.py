"""Brings a segment's queries into shared memory."""

from ...common.coordinates import Q_LEN, rows_of
from ...portable.decode.stream_k import Segment, packed_rows
from ..primitives.gluon import async_copy, barrier, fence_async_shared, gl, jit
from ..primitives.matmuls import ROWS
from .state import BY_PANEL, Program


@jit
def _fill(
    program: Program, segment: Segment, buffer: gl.shared_memory_descriptor, FIRST: gl.constexpr, END: gl.constexpr
) -> None:
    """With the features from the `FIRST` on, and zeros from the `END` on."""
    at, query = packed_rows(segment, gl.arange(0, ROWS, gl.SliceLayout(1, BY_PANEL))[:, None], program.tiles)
    feature = FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, BY_PANEL))[None, :]
    pointers, exists = rows_of(program.q, at, query, feature), (query < program.batch.captured[Q_LEN]) & (feature < END)
    if program.tiles.aligned_queries:
        async_copy.async_copy_global_to_shared(buffer, pointers, exists)
    else:
        buffer.store(gl.load(pointers, exists, 0.0))


@jit
def load_queries(program: Program, segment: Segment) -> None:
    tiles: gl.constexpr = program.tiles
    _fill(program, segment, program.queries.left, 0, tiles.value_size)
    _fill(program, segment, program.queries.right, tiles.value_width // 2, tiles.value_size)
    _fill(program, segment, program.queries.k, tiles.value_size, tiles.value_size + tiles.key_size)
    if tiles.aligned_queries:
        async_copy.commit_group()
        async_copy.wait_group(0)
    fence_async_shared()
    barrier()
