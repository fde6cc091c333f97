"""The constants of the portable forward kernels and of the latent one. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PrefillTiles:
    """What the Blackwell kernel has too."""

    rows: int  # of a tile of scores: queries, times `packed` heads
    keys: int  # its columns
    needs_bounds_check: bool  # whether a tile can reach past the last key
    schedule_rows: int  # the tile of the schedule, or both zero without one
    schedule_keys: int
    key_size: int  # features of K
    key_width: int  # the same, padded to a power of two
    value_size: int
    value_width: int
    lazy: bool  # whether prefill makes a lazy walk


@dataclass(frozen=True)
class Tiles(PrefillTiles):
    stages: int  # tiles of K and V in flight
    tiles_differ: bool  # whether those of K and V have other widths or orders, and so other swizzles
    precision: str  # how float32 operands are multiplied: see `Call.precision`
    packed: int  # heads of a group that share a tile's rows, in decode
    merge_parts: int  # partial states that the merge takes at once: a power of two, or zero for no merge
    stream_k_sequences: int  # their number, padded to a power of two, or zero for split-K
    heads_are_sequences: bool  # whether stream-K counts each head as a sequence, since their lengths differ
    overlap_launch: bool  # whether the merge is a programmatic dependent launch
