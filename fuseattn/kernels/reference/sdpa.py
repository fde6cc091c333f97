"""Runs a call on one of torch's fused GPU kernels.

They give zeros for a row with no visible key, and finding such rows would synchronise. So they take only calls that
have none: those with no mask or a causal one.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...ir.analysis.affine import Affine, affine_form, suits_sdpa_on_a_gpu
from ...ir.training import is_core
from ...torch_private import attention
from ..backward.call import Backward
from ..call import Call
from .blocks import all_rows, operand, with_contiguous_rows

_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def takes(call: Call | Backward) -> bool:
    site = call if isinstance(call, Call) else call.forward
    if not suits_sdpa_on_a_gpu(site.spec, site.policy) or site.q.dtype != site.v.dtype or site.dynamic_kv_len:
        return False
    if isinstance(call, Backward) and (call.d_sum is not None or call.d_tensors or site.out.dtype != site.q.dtype):
        return False
    q, k, v = _operands(site)
    if is_core(site.spec):
        return attention.choice(q, k, v, _form(site).is_causal) in attention.WITH_STATISTICS and q.shape[-1] % 8 == 0
    return attention.choice(q, *_as_a_kernel_needs(q, k, v, _form(site)), _form(site).is_causal) in _FUSED


def forward(call: Call) -> None:
    form, (q, k, v) = _form(call), _operands(call)
    with torch.autocast(call.device.type, enabled=False):
        if is_core(call.spec):
            out, lse = attention.forward(q, k, v, form.is_causal, form.scale)
            call.row_out[..., 0], call.row_out[..., 1] = lse.unflatten(1, call.q.shape[1:3]), 1.0
        else:
            k, v = _as_a_kernel_needs(q, k, v, form)
            out = F.scaled_dot_product_attention(q, k, v, is_causal=form.is_causal, scale=form.scale, enable_gqa=True)
    _fill(call.out, out)
    if call.copy is not None:
        call.copy.copy_(call.out)


def backward(call: Backward) -> None:
    site, form = call.forward, _form(call.forward)
    lse = (site.row_out[..., 0] + site.row_out[..., 1].log()).flatten(1, 2)
    out, d_out = (with_contiguous_rows(x.flatten(1, 2)) for x in (site.out, call.d_out))
    found = attention.backward(d_out, *_operands(site), out, lse, form.is_causal, form.scale)
    for gradient, value in zip((call.d_q, call.d_k, call.d_v), found, strict=True):
        if gradient is not None:
            _fill(gradient, value)


def _form(call: Call) -> Affine:
    form = affine_form(call.spec, call.policy)
    assert form is not None
    return form


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Shaped (batch, head, length, feature)."""
    batch, heads, _, _ = rows = all_rows(call)
    keys = batch, heads, slice(0, 1), slice(0, call.k.shape[3])
    q, k, v = (with_contiguous_rows(operand(call, n, keys if n else rows).flatten(1, 2)) for n in range(3))
    return q, k, v


def _as_a_kernel_needs(q: Tensor, k: Tensor, v: Tensor, form: Affine) -> tuple[Tensor, Tensor]:
    """The one kernel for float32 and for older GPUs knows no grouped heads."""
    if q.shape[1] == k.shape[1] or attention.choice(q, k, v, form.is_causal) in _FUSED:
        return k, v
    return k.repeat_interleave(q.shape[1] // k.shape[1], 1), v.repeat_interleave(q.shape[1] // k.shape[1], 1)


def _fill(result: Tensor, value: Tensor) -> None:
    """With no copy where torch chose the same layout: the result is new, so it may take the other's memory."""
    value = value.unflatten(1, result.shape[1:3])
    same_strides = all(a == b for a, b, n in zip(result.stride(), value.stride(), value.shape, strict=True) if n > 1)
    if same_strides and value.dtype == result.dtype and not value.storage_offset():
        result.set_(value.untyped_storage(), 0, result.shape, result.stride())
    else:
        result.copy_(value)
