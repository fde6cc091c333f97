"""The order of a persistent kernel's work items."""

import heapq
import itertools
from types import SimpleNamespace

import pytest
import torch

from dispatchers import forcing, of
from forms import FORMS, VOTED
from fuseattn.kernels.hopper.backward import claims
from fuseattn.kernels.hopper.primitives import order
from fuseattn.kernels.hopper.primitives.order_plan import equal_items, unequal_items
from support import Recording

_ON_INTEGERS = SimpleNamespace(where=lambda condition, yes, no: yes if condition else no)


@pytest.fixture
def items_of(monkeypatch):
    """The device function, run on Python's integers."""
    monkeypatch.setattr(order, "gl", _ON_INTEGERS)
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


@pytest.mark.parametrize("tiles, splits", [(3, 1), (8, 1), (7, 3), (4, 2)])
def test_pairs_hold_every_tile_once_and_are_equal_work_under_a_causal_mask(tiles, splits, monkeypatch):
    monkeypatch.setattr(claims, "gl", _ON_INTEGERS)
    monkeypatch.setattr(claims, "_run_length", claims._run_length.fn)
    padded = tiles + tiles % 2
    loader = SimpleNamespace(
        tiles=SimpleNamespace(pairs=True, d_q_exit="accumulate", owned=128),
        ranking=equal_items(5, padded),
        order=SimpleNamespace(splits=splits),
        captured=(0, 128 * tiles - 5),
    )
    pairs = [
        [claims.place_at.fn(loader, n) for n in range(claims.first_position.fn(loader, claim), 2 * claim + 2)]
        for claim in range(5 * padded * splits // 2)
    ]
    assert sorted(itertools.chain(*pairs)) == list(itertools.product(range(5), range(tiles), range(splits)))
    assert len({sum(tiles - place.key_tile for place in pair) for pair in pairs}) == 1


@pytest.mark.parametrize(
    "form, kv_heads, shares",
    [
        ("window", 2, True),
        ("alibi", 2, True),
        ("window", 4, True),
        ("window_for_each_head", 2, False),
        ("window_with_a_bias_for_each_head", 2, False),
    ],
)
def test_warpgroups_share_queries_only_where_their_heads_share_the_loaders_work(form, kv_heads, shares, launches):
    q, k, v = (torch.empty(2, heads, 1024, 64, dtype=torch.bfloat16) for heads in (12, kv_heads, kv_heads))
    program, extras = (FORMS | VOTED)[form](q, k)
    with forcing(of("hopper", lambda config: (config.rows, config.keys) == (128, 64))):
        torch.compile(program, backend=Recording())(q, k, v, *extras)
    assert launches[-1].args[-1].packed == (12 // kv_heads if shares else 1)
