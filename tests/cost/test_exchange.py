"""The choice of an exchange for keys that are sharded."""

import pytest

from fuseattn.cost.exchange import Route, ShardedProblem, fastest_exchange, shard_lengths

RANKS, EACH = 8, 32768
BLOCK_BYTES = 8 * EACH * 256 * 2


def exchange(share, heads=8, batch=1, bandwidth=450e9):
    chunks = range(2 * RANKS)
    shares = [[share(queries - keys) for keys in chunks] for queries in chunks]
    lengths = [EACH // 2] * len(chunks)
    return fastest_exchange(ShardedProblem((batch, heads, 4), lengths, lengths, 256, 2, shares), bandwidth)


def causal(behind):
    return 0.5 if behind == 0 else float(behind > 0)


def dense(_):
    return 1.0


def test_causal_work_is_balanced_by_a_trade():
    assert exchange(causal).route is Route.HEADS
    assert exchange(causal, heads=1, batch=16).route is Route.BATCH
    assert exchange(causal).seconds < 0.51 * exchange(dense).seconds


@pytest.mark.parametrize("heads", [2, 9])
def test_heads_that_do_not_divide_are_balanced_by_a_zigzag(heads):
    found = exchange(causal, heads)
    assert found.route is Route.ZIGZAG and found.seconds < 0.51 * exchange(dense, heads).seconds


def test_a_window_sends_one_block():
    found = exchange(lambda behind: {0: 0.24, 1: 0.02}.get(behind, 0.0))
    assert (found.route, found.bytes_sent) == (Route.RING, BLOCK_BYTES)


def test_a_slow_link_takes_the_exchange_that_sends_less():
    fast, slow = exchange(dense), exchange(dense, bandwidth=1e8)
    assert (fast.route, fast.bytes_sent) == (Route.RING, 7 * BLOCK_BYTES)
    assert slow.route is Route.HEADS and slow.bytes_sent < fast.bytes_sent


@pytest.mark.parametrize("length, ranks, lengths", [(8, 4, [2] * 4), (22, 4, [6, 6, 6, 4]), (5, 4, [2, 2, 1, 0])])
def test_shards_are_dtensors(length, ranks, lengths):
    assert shard_lengths(length, ranks) == lengths
