"""Writes a warpgroup's tile to global memory, through shared memory and TMA."""

from ...codegen.contract import Head
from .gluon import fence_async_shared, gl, jit, tma
from .matmuls import ROWS


@jit
def store_tile(
    tile: gl.tensor,
    targets: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    at: Head,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    """To each of the target descriptors. A tile that is wider than the buffer passes through it piece by piece."""
    width: gl.constexpr = buffer.shape[-1]
    if tile.shape[1] > width:
        half: gl.constexpr = tile.shape[1] // 2
        left, right = gl.split(tile.reshape([ROWS, 2, half]).permute([0, 2, 1]))
        store_tile(left, targets, buffer, at, row, column)
        store_tile(right, targets, buffer, at, row, column + half)
    else:
        tma.store_wait(0)
        buffer.reshape([ROWS, width]).store(tile)
        fence_async_shared()
        for n in gl.static_range(len(targets)):
            tma.async_copy_shared_to_global(targets[n], [at.batch, at.head, at.group, row, column], buffer)
