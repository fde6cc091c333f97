"""torch's fused attention kernels for GPUs, with the log-sum-exp that SDPA keeps to itself."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
WITH_STATISTICS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)  # that the functions below can call


def choice(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> SDPBackend:
    """The kernel that SDPA would take."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, is_causal=is_causal, enable_gqa=True))


def forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's log-sum-exp."""
    if choice(q, k, v, is_causal) == SDPBackend.CUDNN_ATTENTION:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)
        return out, lse.view(q.shape[:3])
    out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)
    return out, lse


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """None stands for a bias, and for the offsets of packed sequences. With no dropout, the random state is unread."""
    given, lse, lengths = (d_out, q, k, v, out), lse.contiguous(), (None, None, q.shape[2], k.shape[2])
    if choice(q, k, v, is_causal) == SDPBackend.CUDNN_ATTENTION:
        state = q.new_empty((), dtype=torch.int64)
        return aten._scaled_dot_product_cudnn_attention_backward(
            *given, lse[..., None], state, state, None, *lengths, 0.0, is_causal, scale=scale
        )
    state = q.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(
        *given, lse, *lengths, 0.0, is_causal, state, state, scale=scale
    )
