"""Dropout inside the kernels. Values that are an identity matrix make the result show the mask."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import Recording, assert_gradients_like_eager, gradients, qkv, scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
each_device = pytest.mark.parametrize("device", DEVICES)
SPELLINGS = {
    "function": lambda q, k, v, rate: F.dropout(scores(q, k).softmax(-1), rate) @ v,
    "in place": lambda q, k, v, rate: F.dropout(scores(q, k).softmax(-1).clone(), rate, inplace=True) @ v,
    "transposed": lambda q, k, v, rate: F.dropout(scores(k, q).softmax(-2), rate).mT @ v,
    "sdpa": lambda q, k, v, rate: F.scaled_dot_product_attention(q, k, v, dropout_p=rate),
}
attend = SPELLINGS["function"]


def probes(device, queries=128, heads=8):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, _ = qkv(queries, 128, heads=heads, size=64, device=device, dtype=dtype)
    return q, k, torch.eye(128, device=device, dtype=dtype).repeat(2, heads, 1, 1)


def assert_fair_coins(signs):
    """Each number has mean zero and variance one if the draws are independent."""
    assert abs(signs.mean()) < 4.5 * signs.numel() ** -0.5


@each_device
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rate_and_independence(device, spelling, rate):
    backend, args = Recording(), probes(device)
    compiled = torch.compile(SPELLINGS[spelling], backend=backend)
    first, second = ((compiled(*args, rate) != 0).float().sub(1 - rate) / (rate * (1 - rate)) ** 0.5 for _ in range(2))
    assert [site.fused for site in backend.sites] == [True]
    assert not any("drop" in str(node.target) for node in backend.graphs[0].graph.nodes)
    assert_fair_coins(first)
    assert_fair_coins(first * second)
    for axis in range(4):
        assert_fair_coins(first.narrow(axis, 1, first.shape[axis] - 1) * first.narrow(axis, 0, first.shape[axis] - 1))
    assert_fair_coins(first[..., 1:, 1:] * first[..., :-1, 1:] * first[..., 1:, :-1] * first[..., :-1, :-1])
    for lines in (first.flatten(0, 2), first.flatten(0, 2).T):
        similarity = (lines @ lines.T).triu(1) / lines.shape[1] ** 0.5
        assert similarity.square().sum().item() / (len(lines) * (len(lines) - 1) / 2) == pytest.approx(1, abs=0.08)


@each_device
@pytest.mark.parametrize("queries", [3, 600])
def test_gradients_given_the_same_mask(device, queries):
    q, k, identity = probes(device, queries, heads=3)
    compiled = torch.compile(
        lambda q, k, v, bias: F.dropout((scores(q, k) + bias).softmax(-1), 0.3) @ v, backend="fuseattn"
    )

    def seeded(*args):
        torch.manual_seed(5)
        return compiled(*args)

    bias = torch.randn(3, 1, 128).to(q)
    kept = gradients(seeded, (q, k, identity, bias))[0][0] != 0

    def reference(q, k, v, bias):
        return ((scores(q, k) + bias).softmax(-1) * kept / 0.7) @ v

    assert_gradients_like_eager(seeded, reference, (q, k, torch.randn_like(identity), bias))


@each_device
@pytest.mark.parametrize("inside", [True, False], ids=["compiled checkpoint", "checkpointed compile"])
def test_the_mask_repeats_under_checkpointing(device, inside):
    if inside:
        step = torch.compile(lambda *args: checkpoint(attend, *args, 0.5, use_reentrant=False) * 2, backend="fuseattn")
    else:
        compiled = torch.compile(lambda *args: attend(*args, 0.5) * 2, backend="fuseattn")
        step = lambda *args: checkpoint(compiled, *args, use_reentrant=False)  # noqa: E731
    q, k, v = (x.requires_grad_() for x in probes(device, heads=2))
    out = step(q, k, v)
    upstream = torch.randn_like(out)
    got, want = torch.autograd.grad(out, v, upstream)[0].float(), out.float().mT @ upstream.float()
    assert (got - want).norm() < 0.01 * want.norm()


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    compiled = torch.compile(lambda *args: attend(*args, 0.5), backend="fuseattn", mode="reduce-overhead")
    args, masks = probes("cuda"), []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        masks.append((compiled(*args) != 0) * 2.0 - 1)
    assert_fair_coins(masks[-1] * masks[-2])


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_the_extreme_rates(rate):
    args = (*qkv(9), rate)
    torch.testing.assert_close(torch.compile(attend, backend=Recording())(*args), attend(*args))


def test_weights_that_two_matmuls_read_keep_one_mask():
    def program(q, k, v):
        weights = F.dropout(scores(q, k).softmax(-1), 0.5)
        return weights @ v, weights @ (v * 2)

    first, second = torch.compile(program, backend=Recording())(*qkv(9))
    torch.testing.assert_close(first * 2, second)


@each_device
@pytest.mark.parametrize(("budget", "of_region"), [(0.0, False), (0.05, False), (0.0, True)])
def test_the_mask_repeats_under_a_small_memory_budget(device, budget, of_region):
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if of_region and region is None:
        pytest.skip("this torch has no budgets for regions")

    def program(*args):
        with region(budget) if of_region else contextlib.nullcontext():
            return attend(*args, 0.5) * 2

    step = torch.compile(program, backend="fuseattn", options={"strict": True})
    q, k, v = (x.requires_grad_() for x in probes(device, heads=2))
    with torch._functorch.config.patch(activation_memory_budget=1.0 if of_region else budget):
        out = step(q, k, v)
    upstream = torch.randn_like(out)
    got, want = torch.autograd.grad(out, v, upstream)[0].float(), out.float().mT @ upstream.float()
    assert (got - want).norm() < 0.01 * want.norm()
