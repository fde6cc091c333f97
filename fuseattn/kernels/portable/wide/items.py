"""Where an item lies, and where its weights do."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...codegen.contract import Head
from .arguments import Items


class Item(NamedTuple):
    at: Head
    first_query: tl.tensor


@triton.jit
def item_at(number: tl.tensor, items: Items, ROWS: tl.constexpr) -> Item:
    """Its number counts from the call's first item."""
    tile = number // items.groups
    owner = tile // items.query_tiles
    at = Head(owner // items.heads, owner % items.heads, number % items.groups)
    return Item(at, (items.query_tiles - 1 - tile % items.query_tiles) * ROWS)


@triton.jit
def stored_at(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, items: Items) -> tl.tensor:
    """Pointers to a tile. The rows count from the first item of the launch."""
    return matrix + row[:, None].to(tl.int64) * items.columns + column[None, :]
