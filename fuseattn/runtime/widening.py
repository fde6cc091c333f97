"""Triton's interpreter computes wrong numbers in bfloat16, so it is given float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ir.evaluate import Captured
from ..kernels.backward.call import Backward
from ..kernels.call import Call, Scan, Tangent


def holds_bfloat16(call: Call | Backward | Scan) -> bool:
    call = call.forward if isinstance(call, Backward) else call
    operands = (call.q, call.v, call.out) if isinstance(call, Call) else ()
    return any(tensor.dtype == torch.bfloat16 for tensor in (*operands, *call.captured.tensors))


def run_widened(call: Call | Backward | Scan, run: Callable[[Any], object]) -> None:
    if isinstance(call, Scan):
        run(replace(call, captured=_captured(call.captured)))
    elif isinstance(call, Call):
        run(forward := _forward(call))
        call.out.copy_(forward.out)
    else:
        d_q, d_k, d_v = (None if d is None else _empty(d) for d in (call.d_q, call.d_k, call.d_v))
        d_tensors = {slot: _empty(gradient) for slot, gradient in call.d_tensors.items()}
        run(backward := Backward(_forward(call.forward), call.d_out.float(), call.d_sum, d_q, d_k, d_v, d_tensors))
        for gradient, computed in zip(call.gradients, backward.gradients, strict=True):
            gradient.copy_(computed)


def _captured(captured: Captured) -> Captured:
    return Captured([t.float() if t.dtype == torch.bfloat16 else t for t in captured.tensors], captured.scalars)


def _forward(call: Call) -> Call:
    q, k, v, out = (tensor.float() for tensor in (call.q, call.k, call.v, call.out))
    further: dict[str, Any] = call.further_operands if isinstance(call, Tangent) else {}
    further = {name: tensor.float() for name, tensor in further.items()}
    return replace(call, q=q, k=k, v=v, captured=_captured(call.captured), out=out, **further)


def _empty(gradient: Tensor) -> Tensor:
    return torch.empty_like(gradient, dtype=torch.float32)
