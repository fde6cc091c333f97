"""Which items a program of the backward kernel takes. Items have positions, and a claim is a run of positions:

| Where | A claim is |
|---|---|
| A program carries dQ | All of a head's tiles of keys. Heads are equal work, so programs take them in turn |
| Tiles are paired | The nth tile from the end, and then the nth |
| Elsewhere | One tile, in the order of `primitives/order_plan.py` |

Under a causal mask, all pairs are equal work, so a head's programs stay in step. They start together at the last
queries and go down, and each then joins the others on their way up: see `backward/route.py`.
"""

from typing import NamedTuple

from ...backward.row_stats import CLAIMED_ITEMS
from ...common.coordinates import KV_LEN
from ..primitives.gluon import gl, jit
from ..primitives.order import head_and_rank
from .state import Loader


class Place(NamedTuple):
    owner: gl.tensor  # a head of K and V, counted over the batch
    key_tile: gl.tensor
    split: gl.tensor


@jit
def _run_length(loader: Loader) -> gl.tensor:
    return loader.ranking.tiles if loader.tiles.d_q_exit == "carry" else 1 + loader.tiles.pairs


@jit
def first_position(loader: Loader, claim: gl.tensor) -> gl.tensor:
    position = claim * _run_length(loader)
    if loader.tiles.pairs:  # an odd number of tiles is padded with one that must be skipped
        is_odd = loader.captured[KV_LEN] <= (loader.ranking.tiles - 1) * loader.tiles.owned
        position += gl.where(is_odd & (claim // loader.order.splits % (loader.ranking.tiles // 2) == 0), 1, 0)
    return position


@jit
def next_position(loader: Loader, position: gl.tensor) -> gl.tensor:
    run = _run_length(loader)
    if (position + 1) % run != 0:
        position += 1
    elif loader.tiles.d_q_exit == "carry":
        position += 1 + (gl.num_programs(0) - 1) * run
    else:
        claim = gl.num_programs(0) + gl.atomic_add(loader.counters + CLAIMED_ITEMS, 1, sem="relaxed")
        position = first_position(loader, claim)
    return position


@jit
def place_at(loader: Loader, position: gl.tensor) -> Place:
    """The first keys rank first, since most queries see them."""
    run, splits, key_tiles = _run_length(loader), loader.order.splits, loader.ranking.tiles
    split, position = position // run % splits, position // run // splits * run + position % run
    if loader.tiles.pairs:
        owner, pair = position // key_tiles, position % key_tiles // 2
        key_tile = gl.where(position % 2 == 0, key_tiles - 1 - pair, pair)
    else:
        owner, key_tile = head_and_rank(position, loader.ranking)
    return Place(owner, key_tile, split)
