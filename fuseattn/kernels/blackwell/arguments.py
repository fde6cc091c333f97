"""The constants of the Blackwell kernel. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiles:
    rows: int  # queries in a tile of scores
    keys: int
    needs_bounds_check: bool  # whether a tile can reach past the last key
    schedule_rows: int  # the tile of the schedule, or both zero without one
    schedule_keys: int
    key_size: int  # features of K
    key_width: int  # the same, padded to a power of two
    value_size: int
    value_width: int
    lazy: bool  # these three are those of `BlackwellConfig`
    polynomial: bool
    specialised: bool
