"""The arguments of the Hopper backward kernels. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backward.arguments import Walks


class Order(NamedTuple):
    """The work items. An item is a tile of keys of one head, with one split of its queries."""

    items: Any
    batches: Any
    splits: Any  # of the group, times those of the queries


@dataclass(frozen=True)
class Tiles(Walks):
    stages: int  # slots in the channel of Q, dO and the row statistics
    key_stages: int  # slots in that of K and V
    staged_stages: int  # slots for each warpgroup in that of a bias or mask, or zero for none
    looks_ahead: bool  # whether a step computes the next one's dot products, while its dQ leaves
    computes_d_q: bool
    d_q_exit: str  # how it then leaves the kernel: see `d_q.py`
    store_bytes: int  # of each row, in the buffer from which results are stored
    pairs: bool  # whether a program takes a late tile of keys and then an early one
    batch_innermost: bool  # so that a bias which the batch shares is still in the L2 cache at its next use
