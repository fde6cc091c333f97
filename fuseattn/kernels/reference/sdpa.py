"""Runs a call on one of torch's fused GPU kernels.

They give zeros for a row with no visible key, and finding such rows would synchronise. So they take only calls that
have none: those with no mask or a causal one.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ...ir.analysis.affine import affine_form, suits_sdpa_on_a_gpu
from ...ir.training import is_core
from ...torch_private import attention
from ...torch_private.attention import Sdpa
from ..backward.call import Backward
from ..call import Call
from .blocks import all_rows, operand, with_contiguous_rows

_FUSED = (*attention.WITH_STATISTICS, SDPBackend.EFFICIENT_ATTENTION)


def backend_for(call: Call | Backward) -> SDPBackend | None:
    """None if no fused kernel takes the call."""
    site = call if isinstance(call, Call) else call.forward
    if not suits_sdpa_on_a_gpu(site.spec, site.policy) or site.q.dtype != site.v.dtype:
        return None
    if not is_core(site.spec):
        return backend if (backend := attention.choice(_with_enough_heads(_sdpa_of(site)))) in _FUSED else None
    if isinstance(call, Backward) and (call.d_sum is not None or call.d_tensors or site.out.dtype != site.q.dtype):
        return None
    is_padded = site.q.shape[4] % 8 != 0  # by SDPA, and not by the kernels' own operators
    return (
        backend
        if not is_padded and (backend := attention.choice(_sdpa_of(site))) in attention.WITH_STATISTICS
        else None
    )


def forward(call: Call, backend: SDPBackend) -> None:
    with torch.autocast(call.device.type, enabled=False):
        if is_core(call.spec):
            out, lse = attention.forward(_sdpa_of(call), backend)
            call.row_out[..., 0], call.row_out[..., 1] = lse.unflatten(1, call.q.shape[1:3]), 1.0
        else:
            q, k, v, is_causal, scale = _with_enough_heads(_sdpa_of(call))
            out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True)
    _fill(call.out, out)
    if call.copy is not None:
        call.copy.copy_(call.out)


def backward(call: Backward, backend: SDPBackend) -> None:
    site = call.forward
    lse = (site.row_out[..., 0] + site.row_out[..., 1].log()).flatten(1, 2)
    found = attention.backward(_sdpa_of(site), backend, _readable(site.out), lse, _readable(call.d_out))
    for gradient, value in zip((call.d_q, call.d_k, call.d_v), found, strict=True):
        if gradient is not None:
            _fill(gradient, value)


def _sdpa_of(call: Call) -> Sdpa:
    form, rows = affine_form(call.spec, call.policy), all_rows(call)
    assert form is not None
    keys = *rows[:2], slice(0, 1), slice(0, call.k.shape[3])
    q, k, v = (_readable(operand(call, n, keys if n else rows)) for n in range(3))
    return Sdpa(q, k, v, form.is_causal, form.scale)


def _readable(x: Tensor) -> Tensor:
    """With one axis of heads. The kernels fault on rows that do not start on 16 bytes, which torch never checks."""
    x = with_contiguous_rows(x.flatten(1, 2))
    starts = x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3])
    return x if all(start % 16 == 0 for start in starts) else x.clone(memory_format=torch.contiguous_format)


def _with_enough_heads(call: Sdpa) -> Sdpa:
    """The one kernel for float32 and for older GPUs knows no grouped heads."""
    if (group := call.q.shape[1] // call.k.shape[1]) == 1 or attention.choice(call) in _FUSED:
        return call
    return call._replace(k=call.k.repeat_interleave(group, 1), v=call.v.repeat_interleave(group, 1))


def _fill(result: Tensor, value: Tensor) -> None:
    """With no copy where torch chose the same layout: the result is new, so it may take the other's memory."""
    value = value.unflatten(1, result.shape[1:3])
    same_strides = all(a == b for a, b, n in zip(result.stride(), value.stride(), value.shape, strict=True) if n > 1)
    if same_strides and value.dtype == result.dtype and not value.storage_offset():
        result.set_(value.untyped_storage(), 0, result.shape, result.stride())
    else:
        result.copy_(value)
