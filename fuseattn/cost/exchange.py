"""How ranks that each hold a part of the keys should exchange their data.

Every rank must choose alike, so the choice takes an H100's rate, and nothing of the device at hand.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .gpus import GPUS
from .problem import ceil_div

_H100 = GPUS["H100"]
_FLOPS = 0.6 * _H100.half_flops
_COLLECTIVE_SECONDS = 20e-6  # not measured


def shard_lengths(length: int, ranks: int) -> list[int]:
    """As DTensor divides an axis."""
    most = ceil_div(length, ranks)
    return [max(0, min(most, length - rank * most)) for rank in range(ranks)]


def halved(lengths: Sequence[int]) -> list[int]:
    """The lengths of the *chunks*, of which each rank has two."""
    return [half for length in lengths for half in shard_lengths(length, 2)]


Deal = Sequence[Sequence[int]]  # each rank's chunks, in the order of the sequence


def in_order(ranks: int) -> Deal:
    """Each rank's chunks, as DTensor deals them."""
    return [(2 * rank, 2 * rank + 1) for rank in range(ranks)]


def in_zigzag(ranks: int) -> Deal:
    """With an early and a late chunk each, all ranks have the same causal work at every step of the ring."""
    return [(rank, 2 * ranks - 1 - rank) for rank in range(ranks)]


class Route(enum.Enum):
    RING = enum.auto()
    ZIGZAG = enum.auto()  # a ring, once the chunks are dealt anew
    HEADS = enum.auto()  # the sequence is traded for these
    BATCH = enum.auto()
    STATES = enum.auto()


TRADED_AXES = {Route.HEADS: 1, Route.BATCH: 0}


@dataclass(frozen=True)
class ShardedProblem:
    sizes: tuple[int, int, int]  # the batch, the heads of K and the group
    queries: Sequence[int]  # of each chunk, or of each rank once `dealt`
    keys: Sequence[int]
    row_size: int  # the features of K and of V
    itemsize: int
    shares: Sequence[Sequence[float]]  # of the scores that are computed, for each part's queries and each part's keys

    def __hash__(self) -> int:
        return hash((self.sizes, *self.queries, *self.keys, *itertools.chain(*self.shares)))

    def scores(self, reader: int, owner: int) -> float:
        return self.queries[reader] * self.keys[owner] * self.shares[reader][owner]

    def dealt(self, chunks: Deal) -> ShardedProblem:
        """To ranks that hold these chunks."""
        queries, keys = ([sum(lengths[n] for n in own) for own in chunks] for lengths in (self.queries, self.keys))
        shares = [
            [
                sum(itertools.starmap(self.scores, itertools.product(rows, columns))) / (height * width)
                for columns, width in zip(chunks, keys, strict=True)
            ]
            for rows, height in zip(chunks, queries, strict=True)
        ]
        return replace(self, queries=queries, keys=keys, shares=shares)


class Exchange(NamedTuple):
    route: Route
    seconds: float  # of the forward pass, on the slowest rank
    bytes_sent: int  # by the rank that sends the most


@functools.lru_cache(maxsize=256)
def fastest_exchange(chunks: ShardedProblem, bandwidth: float) -> Exchange:
    ranks = len(chunks.keys) // 2
    problem = chunks.dealt(in_order(ranks))
    found = [_ring(problem, bandwidth)]
    for route, axis in TRADED_AXES.items():
        if 0 not in shard_lengths(problem.sizes[axis], ranks):
            found.append(_trade(problem, route, bandwidth))
    if 0 not in (*chunks.queries, *chunks.keys):
        found.append(_zigzag(chunks.dealt(in_zigzag(ranks)), bandwidth))
    return min(found, key=lambda exchange: exchange.seconds)


def merge_of_states(problem: ShardedProblem, state_bytes: int, bandwidth: float) -> Exchange:
    """For queries that every rank has, in a problem that is `dealt`. Reading the keys may outlast the matmuls."""
    key_bytes = problem.sizes[0] * problem.sizes[1] * problem.keys[0] * problem.row_size * problem.itemsize
    sent = state_bytes * (len(problem.keys) - 1)
    computing = max(*(_seconds(problem, 0, owner) for owner in range(len(problem.keys))), key_bytes / _H100.bandwidth)
    return Exchange(Route.STATES, computing + sent / bandwidth + _COLLECTIVE_SECONDS, sent)


def _seconds(problem: ShardedProblem, rank: int, owner: int) -> float:
    """Of one rank's queries on another's keys."""
    batch, heads, group = problem.sizes
    return 2 * batch * heads * group * problem.scores(rank, owner) * problem.row_size / _FLOPS


def _shard_bytes(problem: ShardedProblem) -> int:
    """Of Q, K, V and the result, on the rank that has the most."""
    batch, heads, group = problem.sizes
    return batch * heads * (group * max(problem.queries) + max(problem.keys)) * problem.row_size * problem.itemsize


def _ring(problem: ShardedProblem, bandwidth: float) -> Exchange:
    """The ranks move in step, and each block of keys travels while the one before it is computed."""
    ranks, key_bytes = len(problem.keys), problem.sizes[0] * problem.sizes[1] * problem.row_size * problem.itemsize
    seconds, computing, sent = 0.0, 0.0, [0] * ranks
    for step in range(ranks):
        pairs = [(rank, owner) for rank in range(ranks) if problem.shares[rank][owner := (rank - step) % ranks]]
        moved = {owner: problem.keys[owner] * key_bytes for _, owner in pairs if step}
        sent = [total + moved.get(owner, 0) for owner, total in enumerate(sent)]
        if pairs:
            seconds += max(computing, max(moved.values()) / bandwidth + _COLLECTIVE_SECONDS if moved else 0)
            computing = max(_seconds(problem, *pair) for pair in pairs)
    return Exchange(Route.RING, seconds + computing, max(sent))


def _zigzag(problem: ShardedProblem, bandwidth: float) -> Exchange:
    ring, moved = _ring(problem, bandwidth), _shard_bytes(problem)
    return Exchange(Route.ZIGZAG, ring.seconds + moved / bandwidth + 2 * _COLLECTIVE_SECONDS, ring.bytes_sent + moved)


def _trade(problem: ShardedProblem, route: Route, bandwidth: float) -> Exchange:
    """Q, K, V and the result each cross once. The work is as even as the heads are, whatever the mask."""
    ranks, traded = len(problem.keys), problem.sizes[TRADED_AXES[route]]
    total = sum(_seconds(problem, rank, owner) for rank in range(ranks) for owner in range(ranks))
    sent = _shard_bytes(problem) * (ranks - 1) // ranks
    return Exchange(route, total * ceil_div(traded, ranks) / traded + sent / bandwidth + 2 * _COLLECTIVE_SECONDS, sent)
