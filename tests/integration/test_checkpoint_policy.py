"""A selective checkpoint treats a fused site as it treats SDPA."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from support import qkv, scores

from .passes_run import passes_run

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("planned_for_a_gpu")


def textbook(q, k, v):
    return scores(q, k).softmax(-1) @ v


def long_flash_attention(context, op, *args, **kwargs):
    saves = op is aten._scaled_dot_product_flash_attention.default and args[1].shape[2] > 20
    return CheckpointPolicy.PREFER_SAVE if saves else CheckpointPolicy.MUST_RECOMPUTE


def checkpointed(attend, policy, cache_hash=None):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    contexts.cache_hash = cache_hash

    def program(*args):
        return checkpoint(lambda *x: attend(*x).sin(), *args, use_reentrant=False, context_fn=contexts)

    return torch.compile(program, backend="fuseattn")


def learning(length=37):
    return [x.requires_grad_() for x in qkv(length)]


@pytest.mark.parametrize(
    "attend, policy, length, forwards",
    [
        (F.scaled_dot_product_attention, [aten._scaled_dot_product_efficient_attention.default], 37, 1),
        (textbook, long_flash_attention, 37, 1),
        (textbook, long_flash_attention, 9, 2),
    ],
)
def test_the_forward_pass_runs_again_only_if_sdpa_would(attend, policy, length, forwards):
    args = learning(length)
    with passes_run() as passes:
        got = torch.autograd.grad(checkpointed(attend, policy)(*args).sum(), args)
    assert passes == {"forward": forwards, "backward": 1}
    assert_close(got, torch.autograd.grad(attend(*args).sin().sum(), args))


def test_a_policy_with_a_hash_is_still_cached():
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        with passes_run() as passes:
            checkpointed(textbook, long_flash_attention, "long flash attention")(*learning()).sum().backward()
        assert passes == {"forward": 1, "backward": 1}
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
