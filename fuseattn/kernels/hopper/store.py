"""Writes a warpgroup's rows of the result, through shared memory and TMA."""

from ..softmax import true_max
from .gluon import fence_async_shared, gl, jit, tma
from .matmuls import by_row, disguised
from .pipeline import ROWS, collect


@jit
def _halves(tile: gl.tensor) -> gl.tuple:
    return gl.split(tile.reshape([ROWS, 2, tile.shape[1] // 2]).permute([0, 2, 1]))


@jit
def store_tile(tile: gl.tensor, targets: gl.tuple, buffer: gl.shared_memory_descriptor, corner: gl.tuple) -> None:
    width: gl.constexpr = targets[0].block_type.shape[4]
    if tile.shape[1] > width:
        left, right = _halves(tile)
        store_tile(left, targets, buffer, corner)
        store_tile(right, targets, buffer, corner[:4] + (corner[4] + tile.shape[1] // 2,))
    else:
        tma.store_wait(0)
        buffer.reshape([ROWS, width]).store(tile)
        fence_async_shared()
        for n in gl.static_range(len(targets)):
            tma.async_copy_shared_to_global(targets[n], corner, buffer)


@jit
def store_item(
    weighted: gl.tuple,
    row_max: gl.tensor,
    sums: gl.tensor,
    message: gl.shared_memory_descriptor,
    results: gl.tuple,
    captured: gl.tuple,
    site: gl.constexpr,
    W: gl.constexpr,
) -> None:
    item = collect(message, 4)  # read again, to spare the registers meanwhile
    at, first = item[:3], item[3]
    targets, staging, row_out = results
    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout)
    row_max = true_max(row_max, row_sum)
    query = first + gl.arange(0, ROWS, row_max.type.layout)
    for n in gl.static_range(len(weighted)):
        chunk = weighted[n]
        column = gl.to_tensor(n * weighted[0].shape[1])
        feature = column + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
        result = site.output(
            chunk,
            by_row(row_max, chunk),
            by_row(row_sum, chunk),
            at,
            by_row(query, chunk),
            feature[None, :],
            captured,
        )
        buffer = staging[n].index(disguised(W, first))  # or its addresses would hold registers through every step
        store_tile(result.to(buffer.dtype), targets[n], buffer, at + (first, column))
    if site.has_row_outputs:
        rows = site.row_outputs(row_max, row_sum, at, query, captured)
        pointer = row_out[0] + (at[0].to(gl.int64) * row_out[1] + at[1].to(gl.int64) * row_out[2])
        pointer += at[2].to(gl.int64) * row_out[3] + query * row_out[4]
        for n in gl.static_range(len(rows)):
            gl.store(pointer + gl.cast(row_out[5], gl.int64) * n, rows[n], query < captured[0])
