"""A row that a finite mask hides wholly takes the mean of V from outside the kernel, where that is its very result."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuseattn
from forms import attention, left_padding
from fuseattn.ir.analysis.masks import find_mask
from fuseattn.ir.text import parse_spec
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.passes import planning
from support import Recording, assert_fuses, assert_gradients_like_eager, assert_like_eager, positions, qkv

LOWEST = torch.finfo(torch.float32).min
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETING else "cpu"


def hiding(modify):
    return attention(lambda s, i, j, valid: modify(s, j <= i, valid[:, None, None]))


replaced = hiding(lambda s, causal, valid: s.masked_fill(~(causal & valid), torch.finfo(s.dtype).min))
ALIKE = {
    "replaced": replaced,
    "replaced twice": hiding(lambda s, causal, valid: s.masked_fill(~causal, -1e9).masked_fill(~valid, -1e9)),
    "added": hiding(lambda s, causal, valid: s + torch.where(causal & valid, 0, LOWEST)),
    "softcapped": hiding(lambda s, causal, valid: (s.tanh() * 30).where(causal & valid, LOWEST)),
    "gated": lambda q, *args: replaced(q, *args) * q.sigmoid(),
}
UNLIKE = {
    "two constants": hiding(lambda s, causal, valid: s.masked_fill(~causal, -2e9).masked_fill(~valid, -1e9)),
    "added twice": hiding(lambda s, causal, valid: s + torch.where(causal, 0, LOWEST) + torch.where(valid, 0, LOWEST)),
    "added, and not rounded away": hiding(lambda s, causal, valid: s + torch.where(causal & valid, 0, -1e9)),
    "beside -inf": hiding(lambda s, causal, valid: s.masked_fill(~valid, LOWEST).masked_fill(~causal, -math.inf)),
    "padding alone": hiding(lambda s, causal, valid: s.masked_fill(~valid, LOWEST)),
}


@pytest.fixture
def at_any_size(monkeypatch, planned_for_a_gpu):
    monkeypatch.setattr(planning, "pays_to_average_values", mock.Mock(return_value=True))
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)


def padded(**sizes):
    q, k, v = qkv(**{"queries": 150, "heads": 4, "kv_heads": 2, "size": 24} | sizes, device=DEVICE)
    return q, k, v + 3, left_padding(q, k)


def skips_for_hidden_rows(backend):
    (call,) = backend.calls("attention")
    mask = find_mask(parse_spec(call.args[5]).score)
    assert "load" in mask.keep.reads
    return mask.anchor is None


@pytest.mark.parametrize("name", ALIKE)
def test_keys_that_are_hidden_alike(name, at_any_size):
    assert skips_for_hidden_rows(assert_fuses(ALIKE[name], *padded(), is_for_inductor=True))


@pytest.mark.parametrize("name", UNLIKE)
def test_any_others_are_visited(name, at_any_size):
    backend, args = Recording(is_for_inductor=True), padded()
    torch.compile(UNLIKE[name], backend=backend)(*args)
    assert not skips_for_hidden_rows(backend)


def test_values_that_a_batch_shares_and_dynamic_lengths_under_inductor(at_any_size):
    def program(q, k, v, start):
        i, j = positions(q, k)
        return (q @ k.mT).masked_fill((j > i) | (j < start[:, None, None, None]), LOWEST).softmax(-1) @ v

    compiled = torch.compile(program, backend="fuseattn", dynamic=True)
    for queries, keys, stance in ((40, 70, "default"), (90, 150, "fail_on_recompile")):
        q, k, v, _ = padded(queries=queries, keys=keys, kv_heads=4)
        args = q, k, v[:1], torch.tensor([0, keys - 9], device=DEVICE)
        with torch.compiler.set_stance(stance):
            assert_like_eager(compiled(*args), program, args)
    assert planning.pays_to_average_values.called


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["replaced", "gated"])
@pytest.mark.parametrize("size, dtype", [(128, torch.bfloat16), (80, torch.float16)])
def test_at_a_size_that_fills_the_gpu(name, size, dtype):
    args = padded(queries=2100, batch=4, heads=16, kv_heads=4, size=size, dtype=dtype)
    assert skips_for_hidden_rows(assert_fuses(ALIKE[name], *args, is_for_inductor=True))


def test_gradients_reach_the_values_through_hidden_rows(at_any_size):
    compiled = torch.compile(replaced, backend=Recording(is_for_inductor=True))
    assert_gradients_like_eager(compiled, replaced, padded(queries=40))


def test_it_is_for_long_batches_and_the_report_counts_it():
    def skipped(program, batch, length):
        q, k, v = qkv(length, batch=batch, heads=16, size=128, dtype=torch.bfloat16, device="meta")
        return fuseattn.explain(program, q, k, v, left_padding(q, k)).sites[0].tiles_skipped

    def sdpa(q, k, v, valid):
        i, j = positions(q, k)
        return F.scaled_dot_product_attention(q, k, v, torch.where((j <= i) & valid[:, None, None], 0, -65504).to(q))

    assert skipped(replaced, 8, 2048) > 0.4
    assert skipped(replaced, 8, 512) == skipped(replaced, 1, 2048) == skipped(sdpa, 8, 2048) == 0
