"""What cannot fuse is declined by name, and still gives eager's result."""

import inspect
from math import inf
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fuseattn import DeclinedError, FallbackWarning
from fuseattn.passes import fuser, pipeline
from fuseattn.passes.rewrite import splice
from support import Recording, assert_declined, positions, qkv, run_fused, scores


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def also(use):
    def program(q, k, v):
        s = scores(q, k)
        weights = s.softmax(-1)
        return weights @ v, use(s, weights)

    return program


def partly_zeroed(q, k, v):
    i, j = positions(q, k)
    hide = j < 3
    lowest = torch.finfo(torch.float32).min
    return scores(q, k).masked_fill(j > i, lowest).masked_fill(hide, lowest).softmax(-1).masked_fill(hide, 0) @ v


DECLINED = {
    "other rows": (also(lambda s, p: p[:, :, :4] * p[:, :, 4:]), "the weights are also used by mul"),
    "second use that is no attention": (also(lambda s, p: p.mT @ s[..., :2].detach()), "are also used"),
    "over queries": (lambda q, k, v: scores(q, k).softmax(-2) @ v, "another axis"),
    "over heads": (lambda q, k, v: scores(q, k).softmax(1) @ v, "another axis"),
    "weights transposed": (lambda q, k, v: scores(q, k).softmax(-1).mT @ v, "another axis"),
    "unknown operator": (lambda q, k, v: scores(q, k).cumsum(-1).softmax(-1) @ v, "cumsum is not supported"),
    "weights squared": (lambda q, k, v: scores(q, k).softmax(-1).square() @ v, "changed key by key"),
    "weights zeroed": (lambda q, k, v: scores(q, k).softmax(-1).tril() @ v, "changed key by key"),
    "one of two masks applied again": (partly_zeroed, "changed key by key"),
    "symmetrised": (lambda q, k, v: ((s := scores(q, k)) + s.mT).softmax(-1) @ v, "rearranged"),
    "float64": (lambda q, k, v: attend(q.double(), k.double(), v.double()), "float64"),
    "wide heads": (lambda q, k, v: attend(q.repeat(1, 1, 1, 70), k.repeat(1, 1, 1, 70), v), "head size of 1120"),
}


@pytest.mark.parametrize(("program", "because"), DECLINED.values(), ids=DECLINED)
def test_declined_with_a_reason_a_line_and_a_hint(program, because):
    backend = run_fused(program, *qkv(8))
    assert backend.sites and not backend.calls("attention")
    site = backend.sites[0]
    assert because in site.reason and site.hint and Path(__file__).parents[1] in Path(site.source).parents


def test_the_line_is_that_of_the_culprit():
    def program(q, k, v):
        s = scores(q, k)
        s = s.cumsum(-1)
        return s.softmax(-1) @ v

    site = assert_declined(program, *qkv(8), because="cumsum")
    assert site.source == f"{__file__}:{inspect.getsourcelines(program)[1] + 2}"


def test_vmap():
    assert_declined(lambda *args: torch.vmap(attend)(*args), *qkv(8), because="torch.func")


def test_a_router_is_not_listed():
    def program(x, gate, experts):
        return ((x @ gate).softmax(-1)[..., None] * torch.einsum("td,edf->tef", x, experts)).sum(1)

    assert not run_fused(program, torch.randn(9, 8), torch.randn(8, 4), torch.randn(4, 8, 8)).sites


def test_strict():
    with pytest.raises(Exception, match="another axis") as raised:
        run_fused(DECLINED["over heads"][0], *qkv(8), strict=True)
    assert isinstance(raised.value.inner_exception, DeclinedError)


@pytest.mark.parametrize("steps", [70, 400])
def test_an_expression_past_the_size_limit_warns(steps):
    def program(q, k, v):
        s = scores(q, k)
        for _ in range(steps):
            s = s.tanh().sin() + 0.5
        return s.softmax(-1) @ v

    with pytest.warns(FallbackWarning, match="past the limit"):
        assert_declined(program, *qkv(8), because="past the limit")


@pytest.mark.parametrize(("module", "name"), [(pipeline, "probe"), (fuser, "match"), (splice, "spec_text")])
def test_a_fault_in_the_analysis_warns(module, name):
    with mock.patch.object(module, name, side_effect=KeyError("bug")), pytest.warns(FallbackWarning, match="KeyError"):
        assert_declined(attend, *qkv(8), because="the analysis failed")


LOOKUPS = {
    "arange": lambda table, ids: table[torch.arange(8) + 3],
    "distances": lambda table, ids: table[torch.arange(8)[:, None] * 2 - torch.arange(8)],
    "input": lambda table, ids: table[ids + 3],
    "negative embedding": lambda table, ids: F.embedding(ids - 1, table[:, None])[:, 0],
    "table of one": lambda table, ids: table[:1][ids],
    "in the part that is cut off": lambda table, ids: table[torch.arange(12)][:8],
    "multiplied by a mask": lambda table, ids: torch.where(torch.arange(8) < 9, -inf, table[ids + 3]),
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_out_of_range_fails_as_in_eager(lookup):
    def program(q, k, v, table, ids):
        return (scores(q, k) + lookup(table, ids)).softmax(-1) @ v

    args = *qkv(8), torch.randn(10), torch.arange(8)
    for function in (program, torch.compile(program, backend=Recording())):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            function(*args)
