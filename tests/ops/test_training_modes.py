"""Training under autocast, with regions of no_grad, and with a scaled loss."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import Recording, assert_gradients_like_eager, qkv, scores

LENGTH, WIDTH = 9, 16
PADDING = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [5]])
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def attend(q, k, v):
    return scores(q, k).masked_fill(FUTURE, -math.inf).softmax(-1) @ v


def textbook(layer, x):
    return attend(*layer(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4))


LAYERS = {
    "textbook": (lambda: nn.Linear(WIDTH, 3 * WIDTH), textbook),
    "checkpointed": (
        lambda: nn.Linear(WIDTH, 3 * WIDTH),
        lambda *args: checkpoint(textbook, *args, use_reentrant=False),
    ),
    "multi-head": (
        lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        lambda layer, x: layer(x, x, x, key_padding_mask=PADDING, attn_mask=FUTURE)[0],
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, activation="gelu", batch_first=True),
        lambda layer, x: layer(x, src_key_padding_mask=PADDING),
    ),
}


def step(call, layer, x, context):
    layer = copy.deepcopy(layer)
    with context:
        out = call(layer, x)
    (out * torch.linspace(-1, 1, out.numel()).view(out.shape).sin()).sum().backward()
    return out, torch.cat([weight.grad.flatten() for weight in layer.parameters()])


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", LAYERS)
def test_autocast(name, inside):
    (build, forward), plain, backend = LAYERS[name], contextlib.nullcontext(), Recording()
    layer, x, autocast = build(), torch.randn(2, LENGTH, WIDTH), torch.autocast("cpu", torch.bfloat16)

    def program(layer, x):
        with torch.autocast("cpu", torch.bfloat16) if inside else plain:
            return forward(layer, x)

    got = step(torch.compile(program, backend=backend), layer, x, plain if inside else autocast)
    for have, want, truth in zip(got, step(forward, layer, x, autocast), step(forward, layer, x, plain), strict=True):
        assert have.dtype == want.dtype
        assert (have - truth).norm() <= 2 * (want - truth).norm()
    assert [site.reason for site in backend.sites] == [None]


def test_an_encoder_layer_with_dropout():
    layer, backend = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.3, batch_first=True), Recording()
    x, direction = torch.randn(2, LENGTH, WIDTH), torch.randn(2, LENGTH, WIDTH)
    compiled = torch.compile(layer, backend=backend)

    def loss(x):
        torch.manual_seed(1)
        return compiled(x.requires_grad_(), src_key_padding_mask=PADDING)[..., 0].sum()

    (gradient,) = torch.autograd.grad(loss(x), x)
    ahead, behind = (loss(x.detach() + 1e-3 * sign * direction) for sign in (1, -1))
    assert_close((gradient * direction).sum(), (ahead - behind) / 2e-3, atol=0.05, rtol=0.02)
    assert [site.reason for site in backend.sites] == [None]


@pytest.mark.parametrize("overflow", [math.inf, math.nan])
def test_a_gradient_scaler_sees_an_overflow(overflow):
    backend, args = Recording(), [x.requires_grad_() for x in qkv(LENGTH, dtype=torch.float16)]
    out = torch.compile(attend, backend=backend)(*args)
    upstream = torch.ones_like(out)
    upstream[0, 0, 4, 0] = overflow
    for gradient in torch.autograd.grad(out, args, upstream):
        assert not gradient[0].isfinite().all() and gradient[1].isfinite().all()
    assert [site.reason for site in backend.sites] == [None]


def test_a_teacher_under_no_grad_beside_a_student():
    def program(q, k, v):
        with torch.no_grad():
            target = attend(k, q, v)
        return attend(q + target, k, v) - target

    backend = Recording()
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, qkv(LENGTH))
    assert (len(backend.calls("attention")), len(backend.calls("trainable_attention"))) == (1, 1)


def test_a_site_without_gradients_before_a_layer_that_copies_its_result_and_learns():
    def program(weight, q, k, v):
        return nn.functional.linear(attend(q.detach(), k.detach(), v.detach()).transpose(0, 2), weight, weight[0])

    backend, args = Recording(), (torch.randn(WIDTH, WIDTH), *qkv(LENGTH))
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, args)
    assert [site.reason for site in backend.sites] == [None]
