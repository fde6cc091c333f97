"""SDPA on jagged tensors is taken over. Dynamo traces it only where torch has a kernel, so on a CPU one is feigned."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nested._internal import sdpa
from torch.nn.attention import SDPBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseattn
from support import Recording

HEADS, SIZE = 3, 16
LENGTHS, OTHER_LENGTHS = [9, 40, 2, 23], [30, 3, 12, 7]


def as_on_a_gpu():
    return mock.patch.object(sdpa, "_select_sdp_backend", return_value=SDPBackend.FLASH_ATTENTION)


def tokens(lengths, **placement):
    rows = [torch.randn(length, HEADS * SIZE, **placement) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)


def attend(x, memory, **options):
    """For a jagged batch or for one sequence."""
    q, k, v = (t.unflatten(-1, (HEADS, SIZE)).transpose(-3, -2) for t in (x, memory.sin(), memory.cos()))
    return x + F.scaled_dot_product_attention(q, k, v, **options).transpose(-3, -2).flatten(-2)


def two_layers(x):
    x = attend(x, x, is_causal=True)
    return attend(x, x, is_causal=True, scale=0.1)


def assert_like_each_sequence(compiled, program, *batches):
    with as_on_a_gpu():
        got = compiled(*batches).values()
    values = [x.values().detach().requires_grad_() for x in batches]
    sequences = (x.split(batch.offsets().diff().tolist()) for x, batch in zip(values, batches, strict=True))
    want = torch.cat([program(*args) for args in zip(*sequences, strict=True)])
    assert_close(got, want)
    upstream = torch.randn_like(want)
    gradients = [x.values() for x in torch.autograd.grad(got, batches, upstream)]
    assert_close(gradients, list(torch.autograd.grad(want, values, upstream)), atol=1e-4, rtol=1e-4)


def test_layers_share_a_schedule_and_a_graph_serves_other_lengths(planned_for_a_gpu):
    compiled = torch.compile(two_layers, backend=(backend := Recording()), dynamic=True)
    for lengths in (LENGTHS, OTHER_LENGTHS):
        assert_like_each_sequence(compiled, two_layers, tokens(lengths))
    assert [site.fused for site in backend.sites] == [True, True]
    assert len(backend.calls("tile_schedule")) == 1


def test_in_a_checkpoint():
    compiled = torch.compile(lambda x: checkpoint(two_layers, x, use_reentrant=False), backend=(backend := Recording()))
    assert_like_each_sequence(compiled, two_layers, tokens(LENGTHS))
    assert [site.fused for site in backend.sites] == [True, True]


def test_a_batch_that_is_made_in_the_graph_from_some_of_its_values():
    def program(values, offsets):
        return two_layers(torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=2, max_seqlen=40)).values()

    values, backend = torch.randn(50, HEADS * SIZE), Recording()
    with as_on_a_gpu():
        got = torch.compile(program, backend=backend)(values, torch.tensor([3, 5, 45]))
    assert_close(got, torch.cat([values[:3], two_layers(values[3:5]), two_layers(values[5:45]), values[45:]]))
    assert [site.fused for site in backend.sites] == [True, True]


def test_cross_attention_through_inductor(planned_for_a_gpu):
    compiled = torch.compile(attend, backend="fuseattn", options={"strict": True})
    assert_like_each_sequence(compiled, attend, tokens(LENGTHS), tokens(OTHER_LENGTHS))


@pytest.mark.parametrize(
    ("options", "ours", "reason"),
    [
        ({"dropout_p": 0.1}, {}, "jagged"),
        ({"is_causal": True}, {}, "jagged"),
        ({}, {"take_over_sdpa": False}, "take_over_sdpa"),
    ],
)
def test_a_declined_call_stays_as_it_was(options, ours, reason):
    before = []

    def backend(graph, inputs):
        before.append(graph.code)
        (site,) = fuseattn.fusion.rewrite(graph, inputs, fuseattn.options.Options(**ours))
        assert reason in site.reason and graph.code == before[0]
        return lambda x, *_: [x]

    with as_on_a_gpu():
        torch.compile(lambda x, memory: attend(x, memory, **options), backend=backend)(
            *map(tokens, (LENGTHS, OTHER_LENGTHS))
        )
    assert len(before) == 1


@pytest.mark.gpu
def test_against_torchs_kernel():
    x = tokens([900, 30, 400, 1, 55], device="cuda")
    compiled = torch.compile(two_layers, backend="fuseattn", options={"strict": True})
    with torch.autocast("cuda", torch.float16):
        got, want = (call(x).values() for call in (compiled, two_layers))
    assert_close(got, want, atol=3e-3, rtol=3e-3)
    gradients = [torch.autograd.grad(out.square().sum(), x)[0].values() for out in (got, want)]
    assert_close(*gradients, atol=2e-2, rtol=1e-2)
