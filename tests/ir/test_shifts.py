"""A site may be measured from below its rows' maxima only if its results cannot tell."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from fuseattn.ir.analysis.shifts import needs_true_max
from fuseattn.ir.build import apply, where
from fuseattn.ir.dtypes import DType
from fuseattn.ir.evaluate import Captured, evaluate
from fuseattn.ir.expr import ROW_MAX, ROW_SUM, SCORE, WEIGHTED, const, load
from fuseattn.ir.spec import Spec
from fuseattn.ir.text import parse_spec
from support import assert_fuses, qkv


def by_hand(s, extra=0):
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / (e.sum(-1, keepdim=True) + extra)


def with_sink(s):
    return torch.cat([s, torch.ones_like(s[..., :1])], -1).softmax(-1)[..., :-1]


def of_scores(function):
    return lambda q, k, v: function(q @ k.mT, v)


def padding_zeroed(q, k, v):
    hidden = k[:, :, None, :, 0] > 0
    return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0) @ v


PROGRAMS = {
    "softmax": (False, of_scores(lambda s, v: s.softmax(-1) @ v)),
    "by hand": (False, of_scores(lambda s, v: by_hand(s) @ v)),
    "logarithmic": (False, of_scores(lambda s, v: s.log_softmax(-1).exp() @ v)),
    "sdpa": (False, lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True)),
    "sink": (False, of_scores(lambda s, v: with_sink(s) @ v)),
    "log-sum-exp": (False, of_scores(lambda s, v: (s.softmax(-1) @ v, s.logsumexp(-1)))),
    "gate": (False, of_scores(lambda s, v: s.softmax(-1) @ v * v.sigmoid())),
    "padding zeroed": (False, padding_zeroed),
    "row maximum": (True, of_scores(lambda s, v: (s.softmax(-1) @ v, s.amax(-1)))),
    "one added": (True, of_scores(lambda s, v: by_hand(s, 1) @ v)),
    "never shifted": (True, of_scores(lambda s, v: (s.exp() / s.exp().sum(-1, keepdim=True)) @ v)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    expected, program = PROGRAMS[name]
    (call,) = assert_fuses(program, *qkv(9)).calls("attention")
    assert needs_true_max(parse_spec(call.args[5])) == expected


MEAN, SINK = apply("div", WEIGHTED, ROW_SUM), load(0, DType.FLOAT32, [])


def spec_of(output):
    return Spec(SCORE, output, DType.FLOAT32)


def results(output, row_max, below):
    """For rows that are measured from so far `below` their maxima."""
    row_max = torch.tensor(row_max)
    point = row_max - below
    point = torch.where(row_max - point > 34, row_max, point)
    growth = (row_max - point).exp()
    leaves = {"row_max": point, "row_sum": 700 * growth, "weighted": -300 * growth}
    return evaluate(output, leaves, Captured([torch.tensor(0.7)]), row_max.device)


SQUARE = apply("mul", ROW_SUM, ROW_SUM)
ROUNDED = apply("sub", ROW_MAX, SINK, dtype=DType.FLOAT16)
ONLY_IN_REAL_NUMBERS = {
    "overflow": (0.0, apply("div", apply("mul", SQUARE, WEIGHTED), apply("mul", SQUARE, ROW_SUM))),
    "underflow": (-80.0, apply("div", *(apply("mul", x, apply("exp", ROW_MAX)) for x in (WEIGHTED, ROW_SUM)))),
    "rounding": (0.0, apply("mul", WEIGHTED, apply("exp", ROUNDED))),
    "a float16 mask": (-65472.0, where(apply("le", ROW_MAX, -65504.0), 0.0, MEAN)),
}


@pytest.mark.parametrize("name", ONLY_IN_REAL_NUMBERS)
def test_what_cancels_only_in_real_numbers(name):
    row_max, output = ONLY_IN_REAL_NUMBERS[name]
    assert not torch.allclose(results(output, row_max, 33.31), results(output, row_max, 0), rtol=1e-3)
    assert needs_true_max(spec_of(output))


PEAK = apply("maximum", ROW_MAX, SINK)
DECAY = apply("exp", apply("sub", ROW_MAX, PEAK))
# Each family moves alike, so that a shift often cancels between two members, and often nearly does.
FAMILIES = [
    [ROW_SUM, WEIGHTED, apply("exp", apply("sub", SINK, ROW_MAX))],
    [ROW_MAX, apply("sub", SINK, apply("log", ROW_SUM))],
    [apply("mul", WEIGHTED, DECAY), apply("mul", ROW_SUM, DECAY), apply("exp", apply("sub", SINK, PEAK))],
]
CONSTANTS = [const(number) for number in (0.0, 1.0, 2.5, math.inf, -math.inf, math.nan, -1e9, -65504.0)]


@st.composite
def variants(draw, family):
    def member():
        return draw(st.sampled_from(family))

    def other():
        return draw(st.sampled_from([*CONSTANTS, SINK, PEAK, ROW_MAX, ROW_SUM, *family]))

    expr = member()
    for kind in draw(st.lists(st.sampled_from(["add", "mul", "div", "maximum", "where", "exp", "log"]), max_size=2)):
        if kind == "where":
            tested = draw(st.sampled_from([expr, ROW_MAX, ROW_SUM, SINK, apply("abs", expr)]))
            condition = apply(draw(st.sampled_from(["eq", "le", "lt"])), tested, other())
            expr = where(condition, *draw(st.permutations([expr, other()])))
        else:
            expr = apply(kind, expr) if kind in ("exp", "log") else apply(kind, expr, other())
    return expr


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_result_that_is_said_to_be_unmoved_is(data):
    family = data.draw(st.sampled_from(FAMILIES))
    output = apply("sub" if ROW_MAX in family else "div", data.draw(variants(family)), data.draw(variants(family)))
    if not needs_true_max(spec_of(output)):
        maxima = [-4.0, 0.0, 1.0, 2.5, 6.0]
        for below in (1.0, 2.5, 34.0):
            got, want = results(output, maxima, below), results(output, maxima, 0)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
