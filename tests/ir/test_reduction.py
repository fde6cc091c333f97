"""However the keys are split, and in whatever order the parts are merged, the state is that of the whole row."""

import functools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuseattn.ir.build import apply
from fuseattn.ir.evaluate import Captured
from fuseattn.ir.expr import ROW_MAX, ROW_SUM, WEIGHTED
from fuseattn.ir.reduction import SOFTMAX, KeyBlock

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
ROWS, FEATURES = (2, 1, 2, 3), 4
EMPTY = SOFTMAX.start((*ROWS, FEATURES), torch.device("cpu"))
MEAN, LOG_SUM_EXP = apply("div", WEIGHTED, ROW_SUM), apply("add", ROW_MAX, apply("log", ROW_SUM))
FILLS = [-math.inf, torch.finfo(torch.float32).min, -1e9, math.inf, math.nan]


@st.composite
def blocks(draw, fills=FILLS):
    """With scores whose exponentials overflow, masks that hide whole parts and whole rows, and dropout."""
    keys, random = draw(st.integers(1, 12)), torch.Generator().manual_seed(draw(st.integers(0, 999)))
    scores = torch.randn(*ROWS, keys, generator=random) * draw(st.sampled_from([1.0, 200.0]))
    for fill in draw(st.lists(st.sampled_from(fills), max_size=2)):
        scores[torch.rand(scores.shape, generator=random) < draw(st.sampled_from([0.05, 0.5, 0.95]))] = fill
    dropout_mask = torch.rand(scores.shape, generator=random) < 0.7 if draw(st.booleans()) else None
    return KeyBlock(scores, torch.randn(*ROWS[:2], keys, FEATURES, generator=random), dropout_mask)


def split(block, data):
    """Into parts that need not be runs of keys."""
    owners = torch.tensor([data.draw(st.integers(0, 4)) for _ in range(block.scores.shape[-1])])
    mask = block.dropout_mask
    return [
        KeyBlock(block.scores[..., own], block.values[:, :, own], None if mask is None else mask[..., own])
        for own in (owners == part for part in owners.unique())
    ]


def assert_same_state(got, want):
    torch.testing.assert_close(got.row_max, want.row_max, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(got, want, equal_nan=True)


@quick
@given(blocks(), st.data())
def test_merging_any_split_in_any_order_gives_the_whole(block, data):
    states = [*map(SOFTMAX.partial, split(block, data)), *[EMPTY] * data.draw(st.integers(0, 2))]
    while len(states) > 1:
        left, right, *rest = data.draw(st.permutations(range(len(states))))
        states = [SOFTMAX.merge(states[left], states[right]), *(states[n] for n in rest)]
    assert_same_state(states[0], SOFTMAX.partial(block))


@quick
@given(blocks(), st.data())
def test_steps_from_the_start_give_torchs_softmax(block, data):
    state = functools.reduce(SOFTMAX.step, split(block, data), EMPTY)
    weights = block.scores.double().softmax(-1) * (1 if block.dropout_mask is None else block.dropout_mask)
    want = (weights @ block.values.double()[:, :, None]).float()
    torch.testing.assert_close(SOFTMAX.finish(state, MEAN, {}, Captured()), want, equal_nan=True)


@quick
@given(blocks(fills=FILLS[:3]), st.data())
def test_the_log_sum_exp_counts_dropped_keys(block, data):
    state = functools.reduce(SOFTMAX.step, split(block, data), EMPTY)
    want = block.scores.double().logsumexp(-1, keepdim=True).float()
    torch.testing.assert_close(SOFTMAX.finish(state, LOG_SUM_EXP, {}, Captured()), want)


def test_hidden_keys_are_no_keys():
    hidden = KeyBlock(torch.full((*ROWS, 5), -math.inf), torch.randn(*ROWS[:2], 5, FEATURES))
    for state in (SOFTMAX.partial(hidden), SOFTMAX.step(EMPTY, hidden)):
        torch.testing.assert_close(state, EMPTY, rtol=0, atol=0)
