"""Tabulates a costly function of the distance from query to key, such as T5's bias, ahead of the attention."""

import triton
import triton.language as tl

from .coordinates import KV_LEN, Q_LEN, head_of
from .signature import DISTANCE_BLOCK, Grid

_BLOCK = tl.constexpr(DISTANCE_BLOCK)


@triton.jit
def fuseattn_tabulate(table: tl.tensor, sizes: tl.tuple, captured: tl.tuple, function: tl.constexpr) -> None:
    """Entry n of a head is the function at key - query = n - (queries - 1)."""
    heads, groups, blocks = Grid(*sizes)
    owner = tl.program_id(0) // blocks
    at = head_of(owner, heads, groups)
    place = tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)
    distance = tl.minimum(place - (captured[Q_LEN] - 1), captured[KV_LEN] - 1)
    entries = function.entry(at, tl.maximum(-distance, 0), tl.maximum(distance, 0), captured)
    tl.store(table + owner.to(tl.int64) * blocks * _BLOCK + place, entries)
