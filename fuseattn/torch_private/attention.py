"""torch's fused attention kernels for GPUs, with the log-sum-exp that SDPA keeps to itself."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
WITH_STATISTICS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)  # that `forward` and `backward` can call


class Sdpa(NamedTuple):
    """The operands are shaped (batch, head, length, feature)."""

    q: Tensor
    k: Tensor
    v: Tensor
    is_causal: bool
    scale: float


def choice(call: Sdpa) -> SDPBackend:
    """The kernel that SDPA would take."""
    try:
        return SDPBackend(torch._fused_sdp_choice(call.q, call.k, call.v, is_causal=call.is_causal, enable_gqa=True))
    except RuntimeError:  # `sdpa_kernel` has turned off all that fit
        return SDPBackend.ERROR


def forward(call: Sdpa, backend: SDPBackend) -> tuple[Tensor, Tensor]:
    """The result, and each row's log-sum-exp."""
    q, k, v, is_causal, scale = call
    if backend == SDPBackend.CUDNN_ATTENTION:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)
        return out, lse.view(q.shape[:3])
    out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)
    return out, lse


def backward(call: Sdpa, backend: SDPBackend, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """None stands for a bias, and for the offsets of packed sequences. With no dropout, the random state is unread."""
    q, k, v, is_causal, scale = call
    lse, lengths = lse.contiguous(), (None, None, q.shape[2], k.shape[2])
    if backend == SDPBackend.CUDNN_ATTENTION:
        # torch 2.11 caches cuDNN's plan by the layouts of Q, K and V alone, so these two must be laid out as it would.
        out, d_out, state = _in_order_of(q, out), _in_order_of(q, d_out), q.new_empty((), dtype=torch.int64)
        return aten._scaled_dot_product_cudnn_attention_backward(
            d_out, q, k, v, out, lse[..., None], state, state, None, *lengths, 0.0, is_causal, scale=scale
        )
    state = q.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(
        d_out, q, k, v, out, lse, *lengths, 0.0, is_causal, state, state, scale=scale
    )


def _in_order_of(q: Tensor, x: Tensor) -> Tensor:
    """Dense, with its axes in the order of Q's strides."""
    order = sorted(range(4), key=lambda axis: (q.stride()[axis] != 0, -q.stride()[axis]))
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
