"""The choice of an exchange for keys that are sharded."""

import pytest

from fuseattn.cost.exchange import ShardedProblem, fastest_exchange, shard_lengths

RANKS, EACH = 8, 32768
BLOCK_BYTES = 8 * EACH * 256 * 2


def exchange(share, heads=8, batch=1, bandwidth=450e9):
    shares = [[share(rank - owner) for owner in range(RANKS)] for rank in range(RANKS)]
    problem = ShardedProblem((batch, heads, 4), [EACH] * RANKS, [EACH] * RANKS, 256, 2, shares)
    return fastest_exchange(problem, bandwidth)


def causal(behind):
    return 0.5 if behind == 0 else float(behind > 0)


def test_causal_work_is_balanced_by_a_trade():
    assert exchange(causal).traded_axis == 1
    assert exchange(causal, heads=1, batch=16).traded_axis == 0
    assert exchange(causal).seconds < 0.51 * exchange(lambda _: 1.0).seconds


def test_too_few_heads_leave_the_ring():
    assert exchange(causal, heads=2).traded_axis is None


def test_a_window_sends_one_block():
    found = exchange(lambda behind: {0: 0.12, 1: 0.01}.get(behind, 0.0))
    assert (found.traded_axis, found.bytes_sent) == (None, BLOCK_BYTES)


def test_a_slow_link_takes_the_exchange_that_sends_less():
    fast, slow = exchange(lambda _: 1.0), exchange(lambda _: 1.0, bandwidth=1e8)
    assert (fast.traded_axis, fast.bytes_sent) == (None, 7 * BLOCK_BYTES)
    assert slow.traded_axis == 1 and slow.bytes_sent < fast.bytes_sent


@pytest.mark.parametrize("length, ranks, lengths", [(8, 4, [2] * 4), (22, 4, [6, 6, 6, 4]), (5, 4, [2, 2, 1, 0])])
def test_shards_are_dtensors(length, ranks, lengths):
    assert shard_lengths(length, ranks) == lengths
