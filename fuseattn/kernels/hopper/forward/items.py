"""How a warpgroup begins and ends a work item, in 16 bits and in FP8: it takes its queries, and stores its results."""

from ...codegen.contract import Head
from ...common import softmax
from ...common.coordinates import Q_LEN, V_DIM, rows_of
from ...common.residual import residual_places, residual_words
from ...common.rows import concatenated
from ...common.softmax import Softmax
from ..primitives.gluon import barrier, fence_async_shared, gl, jit
from ..primitives.mailboxes import mailbox
from ..primitives.matmuls import ROWS, by_row, opaque_to_compiler
from ..primitives.softmax import row_totals
from ..primitives.store import store_tile
from .state import Item, Warpgroup, collect_item, collect_place


@jit
def _compute_queries(wg: Warpgroup, item: Item) -> None:
    """Fills the item's slot of Q, where the site computes that operand."""
    piece: gl.constexpr = wg.site.q_piece
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // (piece // 8), piece // 8], [4, 1], [1, 0])
    chunks = wg.channels.q.tiles(item.q_slot)
    query = item.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    pieces = wg.site.q(item.at, query[:, None], gl.arange(0, piece, gl.SliceLayout(0, layout))[None, :], wg.captured)
    example = gl.zeros([ROWS, piece], wg.channels.q.dtype, layout)
    for n in gl.static_range(len(chunks)):
        chunks[n].store(concatenated(pieces, example, n * chunks[0].shape[1], chunks[n].shape[1]))
    fence_async_shared()
    barrier()


@jit
def mailbox_of(wg: Warpgroup, item_count: gl.tensor) -> gl.shared_memory_descriptor:
    return mailbox(wg.channels.mailboxes, item_count, wg.number)


@jit
def take_item(wg: Warpgroup, item_count: gl.tensor) -> Item:
    q_slot = wg.channels.q.await_filled(item_count, wg.number)
    item = collect_item(mailbox_of(wg, item_count), q_slot, wg.tiles)
    if wg.site.q_piece:
        _compute_queries(wg, item)
    return item


@jit
def _store_residual(wg: Warpgroup, result: gl.tensor, at: Head, first_query: gl.tensor, column: gl.tensor) -> None:
    """Straight from the registers, since no shared memory is left for it."""
    words = residual_words(result, wg.site.residual_shift)
    query = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, words.type.layout))[:, None]
    word = column // 4 + gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :]
    pointers, exists = residual_places(rows_of(wg.outputs.row_out, at, query, query * 0), word, wg.captured[V_DIM])
    gl.store(pointers, words, (query < wg.captured[Q_LEN]) & exists)


@jit
def _store_row_outputs(wg: Warpgroup, state: Softmax, at: Head, query: gl.tensor) -> None:
    row_out = wg.outputs.row_out
    rows = wg.site.row_outputs(state.row_max, state.row_sum, at, query, wg.captured)
    pointer = row_out.pointer + (
        at.batch.to(gl.int64) * row_out.batch_stride + at.head.to(gl.int64) * row_out.head_stride
    )
    pointer += at.group.to(gl.int64) * row_out.group_stride + query * row_out.row_stride
    for n in gl.static_range(len(rows)):
        gl.store(pointer + gl.cast(row_out.feature_stride, gl.int64) * n, rows[n], query < wg.captured[Q_LEN])


@jit
def store_item(wg: Warpgroup, state: Softmax, box: gl.shared_memory_descriptor) -> None:
    """It reads the item's place from its mailbox again, so that no register need hold that through the steps."""
    at, first_query = collect_place(box)
    state = softmax.finish(row_totals(state))
    weighted, row_max, row_sum = state
    query = first_query + gl.arange(0, ROWS, row_max.type.layout)
    for n in gl.static_range(len(weighted)):
        chunk = weighted[n]
        column = gl.to_tensor(n * weighted[0].shape[1])
        feature = column + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
        result = wg.site.output(
            chunk,
            by_row(row_max, chunk),
            by_row(row_sum, chunk),
            at,
            by_row(query, chunk),
            feature[None, :],
            wg.captured,
        )
        # With a constant index, the buffer's addresses would be computed once, and hold registers through every step.
        buffer = wg.outputs.buffers[n].index(opaque_to_compiler(wg.number, first_query))
        store_tile(result.to(buffer.dtype), wg.outputs.targets[n], buffer, at, first_query, column)
        if wg.site.residual_shift:
            _store_residual(wg, result, at, first_query, column)
    if wg.site.has_row_outputs:
        _store_row_outputs(wg, state, at, query)
