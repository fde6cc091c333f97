"""Lists, for each tile of keys, the tiles of queries that see it."""

import triton
import triton.language as tl

from ..common.schedule import FIRST_TILE, list_classes


@triton.jit
def fuseattn_backward_list_tiles(
    table: tl.tensor, classes: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor
) -> None:
    owner, column = tl.program_id(0).to(tl.int64) // key_tiles, tl.program_id(0) % key_tiles
    row = table + tl.program_id(0).to(tl.int64) * (query_tiles + FIRST_TILE)
    list_classes(row, classes + (owner * query_tiles * key_tiles + column) * 2, 2 * key_tiles, query_tiles)
