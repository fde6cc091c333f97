"""The order of a persistent kernel's work items."""

import heapq
import itertools
from types import SimpleNamespace

import pytest

from fuseattn.kernels.hopper.primitives import order
from fuseattn.kernels.hopper.primitives.order_plan import equal_items, unequal_items


@pytest.fixture
def items_of(monkeypatch):
    """The device function, run on Python's integers."""
    monkeypatch.setattr(order, "gl", SimpleNamespace(where=lambda condition, yes, no: yes if condition else no))
    locate = order.head_and_rank.fn
    return lambda ranking: [
        locate(n, ranking) for n in range((ranking.early_heads + ranking.late_heads) * ranking.tiles)
    ]


def test_every_item_comes_once(items_of):
    for heads, tiles, cached in itertools.product((1, 2, 7, 30), (1, 3, 4, 13), (1, 2, 5, 40)):
        rankings = equal_items(heads, tiles), *(unequal_items(heads, tiles, cached, defers) for defers in (False, True))
        for ranking in rankings:
            assert sorted(items_of(ranking)) == list(itertools.product(range(heads), range(tiles)))


def test_deferred_tiles_level_a_causal_mask(items_of):
    def longest_over_mean(ranking):
        ends = [0] * 132
        for _, rank in items_of(ranking):
            heapq.heapreplace(ends, ends[0] + ranking.tiles - rank)
        return max(ends) * len(ends) / sum(ends)

    assert longest_over_mean(unequal_items(16, 32, 4, defers=True)) < 1.03
    assert longest_over_mean(unequal_items(16, 32, 4, defers=False)) > 1.08
