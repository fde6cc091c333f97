"""A projection of a site's forward pass with its sequence sharded over some ranks."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F

from ..cost.exchange import Route, ShardedProblem, fastest_exchange, halved, in_order, merge_of_states, shard_lengths
from ..passes.findings import Fusion
from ..torch_private.operators import outside_modes
from .details import tiling_of
from .tile_map import Tile, tile_map


@dataclass(frozen=True)
class Projection:
    exchange: str
    bytes_sent: int  # by the rank that sends the most
    peak_bytes: int  # of the rank that holds the most: its operands, its result and what it receives
    seconds: float


def projected(fusion: Fusion, ranks: int) -> Projection | None:
    """None where a rank would hold no key, or the site takes no sharded keys. Too few queries are replicated."""
    attention, whole, tiling = fusion.attention, fusion.problem, tiling_of(fusion)
    queries, keys = shard_lengths(whole.queries, ranks), shard_lengths(whole.keys, ranks)
    if 0 in keys or whole.latent or attention.readouts or attention.part:
        return None
    with outside_modes():
        visited = (tile_map(tiling) != Tile.SKIPPED).float().mean(0, keepdim=True)
        shares = F.adaptive_avg_pool2d(visited, 2 * ranks)[0].tolist()
    batch, heads, group = tiling.sizes[:3]
    is_replicated, row_size = 0 in queries, whole.key_size + whole.value_size
    queries = [whole.queries] * ranks if is_replicated else queries
    chunks = ShardedProblem((batch, heads, group), halved(queries), halved(keys), row_size, whole.itemsize, shares)
    own_queries, own_keys = whole.query_bytes * queries[0] // whole.queries, whole.key_bytes * keys[0] // whole.keys
    state = whole.heads * group * queries[0] * (whole.value_size + 2) * 4
    if is_replicated:
        found = merge_of_states(chunks.dealt(in_order(ranks)), state, fusion.choice.link_bandwidth)
        return Projection("merge of states", found.bytes_sent, own_queries + own_keys + ranks * state, found.seconds)
    found = fastest_exchange(chunks, fusion.choice.link_bandwidth)
    # The ring holds two more blocks of keys and three states. A trade holds its operands twice, and two buffers.
    in_ring = 2 * own_keys + 3 * state
    rings = {Route.RING: ("ring", in_ring), Route.ZIGZAG: ("zigzag ring", in_ring + own_queries + own_keys)}
    name, further = rings.get(found.route, ("all-to-all", 2 * own_queries + own_keys))
    return Projection(name, found.bytes_sent, own_queries + own_keys + further, found.seconds)
