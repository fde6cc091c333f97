"""Sends a tile of a gradient to global memory, through the warpgroup's buffer."""

from ...codegen.contract import Head
from ..primitives.gluon import gl, jit
from ..primitives.matmuls import ROWS, opaque_to_compiler
from ..primitives.store import store_tile
from .state import Warpgroup


@jit
def send_result(
    wg: Warpgroup, tile: gl.tensor, target: gl.base_value, at: Head, row: gl.tensor, column: gl.tensor
) -> None:
    each: gl.constexpr = ROWS * wg.tiles.store_bytes // target.block_type.nbytes  # tiles in a warpgroup's buffer
    columns: gl.constexpr = target.block_type.shape[-1]
    buffers = wg.outputs.buffers._reinterpret(target.dtype, [2 * each, 1, 1, 1, ROWS, columns], target.layout)
    buffer = buffers.index(opaque_to_compiler(wg.number * each, row))
    store_tile(tile.to(target.dtype), (target,), buffer, at, row, column)
