"""Weights that are an elementwise function of the scores, with or without a division by their sum."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseattn
from support import Recording, assert_fuses, assert_trains, positions, qkv, run_fused, scores

LOWEST = torch.finfo(torch.float32).min


def normalised(w, least=1e-6):
    return w / (w.sum(-1, keepdim=True) + least)


# Each takes the scores, the distance back to the key and a tensor with a number for each head. True if it is masked.
WEIGHTS = {
    "sigmoid": (lambda s, d, x: (s - 3).sigmoid(), False),
    "sigmoid of -inf": (lambda s, d, x: (s.masked_fill(d < 0, -inf) + x).sigmoid(), True),
    "sigmoid of a finite mask": (lambda s, d, x: (s + (d < 0) * LOWEST).sigmoid(), True),
    "squared relu": (lambda s, d, x: F.relu(s.where(d >= 0, -1e9)).square() / 37, True),
    "silu times a mask": (lambda s, d, x: F.silu(s + x * d) / 37 * ((d >= 0) & (d < 9)), True),
    "decay": (lambda s, d, x: s * torch.where(d >= 0, torch.exp(-x.abs() * d.clamp(min=0)), 0), True),
    "tril": (lambda s, d, x: s.tril(), True),
    "exp with no sum": (lambda s, d, x: (s / 4).exp(), False),
    "a sum of two": (lambda s, d, x: s.tanh() - 0.5 * s.sigmoid(), False),
    "normalised": (lambda s, d, x: normalised(F.elu(s).add(1) * (d >= 0)), True),
    "normalised, with empty rows": (lambda s, d, x: normalised(s.square() * (d > 20), 0.5), True),
    "RetNet's clamped sum": (lambda s, d, x: (w := s * (d >= 0)) / w.detach().sum(-1, True).abs().clamp(min=1), True),
    "a softmax made of pow": (lambda s, d, x: normalised(2**s, 0), False),
}


def attention(weigh):
    def program(q, k, v, x):
        i, j = positions(q, k)
        k, v = (t.repeat_interleave(2, 1) for t in (k, v))
        return weigh(scores(q, k), i - j, x).to(v.dtype) @ v

    return program


def arguments(**placement):
    return *qkv(37, 50, heads=4, kv_heads=2, value_size=8, **placement), torch.randn(4, 1, 1, **placement) / 4


@pytest.mark.parametrize("weigh, is_masked", WEIGHTS.values(), ids=WEIGHTS)
def test_results_and_masks(weigh, is_masked):
    assert_fuses(attention(weigh), *arguments())
    (site,) = fuseattn.explain(attention(weigh), *arguments()).sites
    assert (site.mask is not None) == is_masked and site.score.startswith("weight(")


@pytest.mark.parametrize("weigh", [weigh for weigh, _ in WEIGHTS.values()], ids=WEIGHTS)
def test_gradients(weigh):
    assert_trains(attention(weigh), *arguments())


@pytest.mark.parametrize("name", ["silu times a mask", "normalised"])
def test_dynamic_shapes_in_bfloat16(name):
    assert_trains(attention(WEIGHTS[name][0]), *arguments(dtype=torch.bfloat16), dynamic=True)


def test_a_division_after_the_second_matmul():
    def program(q, k, v):
        w = scores(q, k).sigmoid()
        return w @ v / w.sum(-1, keepdim=True)

    assert_fuses(program, *qkv())
    assert_trains(program, *qkv())


def test_zero_times_a_mask_of_infinity_stays_nan():
    assert_fuses(attention(lambda s, d, x: F.silu(s.masked_fill(d < 0, -inf))), *arguments())


@pytest.mark.parametrize("scale", [lambda w: w, normalised], ids=["plain", "normalised"])
def test_dropout(scale):
    """With V as the identity, the result is the weights."""
    q, k, _ = qkv(60, 40)

    def program(q, k, v):
        return F.dropout(scale(scores(q, k).sigmoid()), 0.25) @ v

    backend, v = Recording(), torch.eye(40)[:, :32].expand(2, 3, -1, -1).contiguous().requires_grad_()
    got = torch.compile(program, backend=backend)(q, k, v)
    torch.testing.assert_close(got, scale(scores(q, k).sigmoid())[..., :32] * (got != 0) / 0.75)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), v)[0][..., :32, 0], got.sum(2))
    assert 0.22 < (got == 0).float().mean() < 0.28 and [site.fused for site in backend.sites] == [True]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(3, 64, 16)) for _ in range(2))

    def forward(self, x):
        return F.gelu(x @ self.up.mT) @ self.down


NO_SITES = {
    "an MLP": (lambda x, a, b, c: F.gelu(x @ a + c) @ b, [(2, 70, 16), (16, 64), (64, 16), (64,)]),
    "linear layers": (lambda x, a, b: x.matmul(a.T).relu().matmul(b.T), [(70, 16), (64, 16), (16, 64)]),
    "a gated MLP": (lambda x, a, g, b: (F.silu(x @ a) * (x @ g)) @ b, [(70, 16), (16, 64), (16, 64), (64, 16)]),
    "batched experts": (lambda x, a, b: (x @ a).relu() @ b, [(3, 70, 16), (3, 16, 64), (3, 64, 16)]),
    "experts' parameters": (Experts(), [(3, 70, 16)]),
    "a low rank": (lambda x, a, b: (x @ a.mT).tanh() @ b, [(3, 70, 32), (3, 8, 32), (3, 8, 32)]),
    "a plain chain": (lambda q, k, v: q @ k.mT @ v, [(3, 70, 16)] * 3),
    "returned weights": (lambda q, k, v: ((w := scores(q, k).sigmoid()) @ v, w), [(3, 70, 16)] * 3),
    "a sum of other numbers": (lambda q, k, v: (s := scores(q, k)) / s.abs().sum(-1, True) @ v, [(3, 70, 16)] * 3),
}


@pytest.mark.parametrize("program, shapes", NO_SITES.values(), ids=NO_SITES)
def test_other_pairs_of_matmuls_are_no_sites(program, shapes):
    assert not run_fused(program, *map(torch.randn, shapes), strict=True).sites


def test_float16_could_overflow_before_the_division():
    def program(q, k, v):
        return normalised(scores(q, k).float().square()).to(v.dtype) @ v

    assert not run_fused(program, *(x * 40 for x in qkv(dtype=torch.float16))).sites
