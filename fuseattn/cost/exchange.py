"""How ranks that each hold a part of the keys should exchange their data.

Every rank must choose alike, so the choice takes an H100's rate, and nothing of the device at hand.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class ShardedProblem:
    sizes: tuple[int, int, int]  # the batch, the heads of K and the group
    queries: Sequence[int]  # of each rank
    keys: Sequence[int]
    row_size: int  # the features of K and of V
    itemsize: int
    shares: Sequence[Sequence[float]]  # of the scores that are computed, for each rank's queries and each rank's keys


class Exchange(NamedTuple):
    seconds: float  # of the forward pass, on the slowest rank
    bytes_sent: int  # by the rank that sends the most
    traded_axis: int | None  # the batch or the heads, for which the sequence is traded. None for the ring


def fastest_exchange(problem: ShardedProblem, bandwidth: float) -> Exchange:
    ranks = len(problem.keys)
    trades = [_trade(problem, axis, bandwidth) for axis in (1, 0) if 0 not in shard_lengths(problem.sizes[axis], ranks)]
    return min([_ring(problem, bandwidth), *trades], key=lambda exchange: exchange.seconds)


def merge_of_states(problem: ShardedProblem, state_bytes: int, bandwidth: float) -> Exchange:
    """For queries that every rank has. Reading the keys may take longer than the matmuls."""
    key_bytes = problem.sizes[0] * problem.sizes[1] * problem.keys[0] * problem.row_size * problem.itemsize
    sent = state_bytes * (len(problem.keys) - 1)
    computing = max(*(_seconds(problem, 0, owner) for owner in range(len(problem.keys))), key_bytes / _H100.bandwidth)
    return Exchange(computing + sent / bandwidth + _COLLECTIVE_SECONDS, sent, None)


def _seconds(problem: ShardedProblem, rank: int, owner: int) -> float:
    """Of one rank's queries on another's keys."""
    batch, heads, group = problem.sizes
    scores = batch * heads * group * problem.queries[rank] * problem.keys[owner] * problem.shares[rank][owner]
    return 2 * scores * problem.row_size / _FLOPS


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
    return Exchange(seconds + computing, max(sent), None)


def _trade(problem: ShardedProblem, axis: int, bandwidth: float) -> Exchange:
    """Q, K, V and the result each cross once. The work is as even as the heads are, whatever the mask."""
    ranks, (batch, heads, group) = len(problem.keys), problem.sizes
    total = sum(_seconds(problem, rank, owner) for rank in range(ranks) for owner in range(ranks))
    rows = batch * heads * (group * max(problem.queries) + max(problem.keys))
    sent = rows * problem.row_size * problem.itemsize * (ranks - 1) // ranks
    share = ceil_div(problem.sizes[axis], ranks) / problem.sizes[axis]
    return Exchange(total * share + sent / bandwidth + 2 * _COLLECTIVE_SECONDS, sent, axis)
