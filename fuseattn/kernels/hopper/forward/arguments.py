"""The arguments of the Hopper prefill kernel, in 16 bits and in FP8. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Order(NamedTuple):
    """The work items. An item has a part for each warpgroup, and a part is 64 queries of one head of Q."""

    items: Any
    batches: Any
    heads: Any  # of K and V
    groups: Any  # heads of Q for each of those, or one if they are packed


class ScaleSizes(NamedTuple):
    """What the FP8 scales are indexed by, or `ScaleSizes(0)` in 16 bits.

    Those of Q are shaped (batch, head, group, padded query), and those of K and V (batch, head, key tile).
    """

    heads: Any
    groups: Any = None
    padded_queries: Any = None
    key_tiles: Any = None


@dataclass(frozen=True)
class Tiles:
    rows: int  # of scores in a work item: 64 for each warpgroup
    keys: int  # in a step
    needs_bounds_check: bool  # whether a tile can reach past the last key
    schedule_rows: int  # the tile of the schedule, or both zero without one
    schedule_keys: int
    key_size: int  # features of K
    value_size: int
    warpgroups: int  # that compute
    packed: int  # heads of Q that the parts run through, before they go on to the next 64 queries
    stages: int  # slots in the channels of K and V
    q_stages: int  # slots in that of Q, for each warpgroup
    staged_stages: int  # likewise for a bias or mask that comes by TMA, or zero for none
    registers: int  # for each thread that computes
    loader_registers: int
    overlap: str  # what runs beside P V: the "softmax", only the "first" matmul, or "none"
    overlap_items: bool  # whether an item's last P V overlaps the next one's first Q K^T
    pingpong: bool  # whether the warpgroups start their matmuls in a fixed order
    any_masked: bool  # whether any tile is partly masked
    any_full: bool  # whether any is not
    lazy: bool  # whether full tiles keep a stale row maximum until a weight grows too large
    lazy_masked: bool  # whether masked tiles do
    batch_innermost: bool  # so that a bias which the batch shares is still in the L2 cache at its next use
    claim_work: bool  # whether programs claim unequal items from a counter, or take equal ones in turn
    fp8: bool
    loader: str  # of K and V: "tma", "copy" from a paged cache, or "compute" from a quantized one
