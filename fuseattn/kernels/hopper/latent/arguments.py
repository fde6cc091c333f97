"""The latent kernel's constants. It shares its other arguments with the portable decode kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ...portable.prefill.arguments import Tiles


@dataclass(frozen=True)
class LatentTiles(Tiles):
    key_loader: str  # "tma", or "copy" from gathered rows, or "widen" from rows of 8 bits
    value_loader: str
    gathers: bool  # whether either of those is not "tma"
    shares_prefetches: bool  # whether two programs read the same keys, and each asks the L2 cache for half
    aligned_queries: bool  # whether their rows are contiguous, and begin and end on 16 bytes
    aligned_result: bool
    registers: tuple[int, ...]  # for a thread of the follower and of each loader
