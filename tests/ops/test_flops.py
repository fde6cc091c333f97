"""`FlopCounterMode` counts a fused site as it counts the matmuls that the site replaces."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fuseattn
from support import qkv, scores


def grouped(q, k, v):
    return scores(q, k.repeat_interleave(2, 1)).softmax(-1) @ v.repeat_interleave(2, 1)


def flops(call, args):
    with FlopCounterMode(display=False) as counter:
        if (result := call(*args)).requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("learning", ["", "qkv", "q", "v"])
def test_the_count_is_eagers_and_the_scores_once_more_for_a_backward_pass(learning):
    operands = qkv(5, 37, heads=4, kv_heads=2, size=16, value_size=8)
    args = [x.requires_grad_(name in learning) for name, x in zip("qkv", operands, strict=True)]
    fused, report = fuseattn.fuse(torch.fx.symbolic_trace(grouped), args)
    assert [site.fused for site in report.sites] == [True]
    scores_again = 2 * args[0].numel() * 37 if learning else 0
    assert flops(fused, args) == flops(grouped, args) + scores_again
