"""The order in which the programs of a persistent kernel take their work items. Needs no Triton.

An item is a tile of one head, and a head's tiles are ranked from the one that tends to be longest. Items come head by
head, so that programs share operands in the L2 cache. But where they differ in length, the end must be levelled:

    the early heads | the late heads, less their deferred tiles | the deferred tiles of all late heads, interleaved
                    | head by head | the last heads, interleaved |
"""

from __future__ import annotations

from typing import Any, NamedTuple

_DEFERRED_PART = 4  # of a head's tiles. Under a causal mask they read that part of its operands


class Ranking(NamedTuple):
    tiles: Any  # of each head
    deferred_tiles: Any
    early_heads: Any
    late_heads: Any
    last_heads: Any  # which are among the late ones


def equal_items(heads: int, tiles: int) -> Ranking:
    return Ranking(tiles, 0, early_heads=heads - 1, late_heads=1, last_heads=1)


def unequal_items(heads: int, tiles: int, cached_heads: int, defers: bool) -> Ranking:
    """The L2 cache holds the operands of `cached_heads`. Deferred tiles read theirs a second time."""
    last = min(heads, cached_heads)
    deferred = tiles // _DEFERRED_PART if defers and heads > last else 0
    late = min(heads, last * _DEFERRED_PART) if deferred else last
    return Ranking(tiles, deferred, early_heads=heads - late, late_heads=late, last_heads=last)
