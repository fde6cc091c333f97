"""Sends a tile of a gradient to global memory, through the warpgroup's buffer."""

from ...codegen.contract import Head
from ..primitives.gluon import gl, jit
from ..primitives.matmuls import ROWS, opaque_to_compiler, zeros
from ..primitives.store import store_tile
from .state import Warpgroup


@jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    width: gl.constexpr = 2 * left.shape[1]
    tile = gl.join(left, right).permute([0, 2, 1]).reshape([ROWS, width])
    return gl.convert_layout(tile, zeros(width).type.layout, assert_trivial=True)


@jit
def padded(tile: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    if tile.shape[1] < WIDTH:
        tile = padded(_side_by_side(tile, zeros(tile.shape[1])), WIDTH)
    return tile


@jit
def joined(chunks: gl.tuple, WIDTH: gl.constexpr) -> gl.tensor:
    """A gradient as one tile. TMA stores nothing of what lies past the head."""
    tile = chunks[0]
    if len(chunks) > 1:
        tile = _side_by_side(tile, padded(chunks[1], tile.shape[1]))
    return padded(tile, WIDTH)


@jit
def send_result(
    wg: Warpgroup, tile: gl.tensor, target: gl.base_value, at: Head, row: gl.tensor, column: gl.tensor
) -> None:
    each: gl.constexpr = ROWS * wg.tiles.store_bytes // target.block_type.nbytes  # tiles in a warpgroup's buffer
    columns: gl.constexpr = target.block_type.shape[-1]
    buffers = wg.outputs.buffers._reinterpret(target.dtype, [2 * each, 1, 1, 1, ROWS, columns], target.layout)
    buffer = buffers.index(opaque_to_compiler(wg.number * each, row))
    store_tile(tile.to(target.dtype), (target,), buffer, at, row, column)
