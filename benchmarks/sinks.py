"""Measures the error of the gradients beside an attention sink, against float64."""

import math

import timing
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

HEADS, SIZE, HEIGHT = 8, 128, 14
TOKENS = (1024, 12_288)


def attention(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    scores = (q @ k.mT * SIZE**-0.5).masked_fill(at[:, None] < at, -math.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(v.dtype) @ v


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def cudnn(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def beside_a_sink(tokens):
    """The first key scores `HEIGHT` above the others and has a small value, as in trained models."""
    q, k, v, upstream = torch.randn(4, 1, HEADS, tokens, SIZE, device="cuda")
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0, 0], v[:, :, 0] = HEIGHT * SIZE**0.5 / 8, v[:, :, 0] * 0.02
    return [x.bfloat16() for x in (q, k, v, upstream)]


def gradients(call, *tensors):
    """Of Q and K."""
    *operands, upstream = (x.detach().requires_grad_() for x in tensors)
    return torch.autograd.grad(call(*operands), operands, upstream)[:2]


def main():
    torch.manual_seed(0)
    fused = torch.compile(attention, backend="fuseattn", dynamic=False, options={"strict": True})
    timing.print_heading("Relative error of dQ and dK", ["Tokens", "Eager", "cuDNN", "fuseattn"])
    for tokens in TOKENS:
        tensors = beside_a_sink(tokens)
        by_head = [gradients(attention, *(x[:, [head]].double() for x in tensors)) for head in range(HEADS)]
        exact = [torch.cat(parts, 1) for parts in zip(*by_head, strict=True)]
        pairs = (zip(gradients(call, *tensors), exact, strict=True) for call in (attention, cudnn, fused))
        errors = (", ".join(f"{(got - want).norm() / want.norm():.1%}" for got, want in pair) for pair in pairs)
        timing.print_row(f"{tokens:,}", *errors)


if __name__ == "__main__":
    main()
