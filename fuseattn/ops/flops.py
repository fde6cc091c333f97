"""The operators' formulas for `FlopCounterMode`, which the partitioner also uses under a memory budget.

As torch does for SDPA, they count whole matmuls, whatever tiles a mask lets the kernel skip.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from . import attention, core, readouts, relative_shift  # noqa: F401  (they define the operators)


def _matmul_flops(q: torch.Size, v: torch.Size) -> tuple[int, int]:
    """Of one matmul over the features of Q, and of one over those of V. A latent K lacks some of Q's features."""
    scores = math.prod(q[:4]) * v[3]
    return 2 * scores * q[4], 2 * scores * v[4]


@register_flop_formula([torch.ops.fuseattn.attention, torch.ops.fuseattn.attention_forward])
def _forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return sum(_matmul_flops(q, v))


@register_flop_formula(torch.ops.fuseattn.weights)
def _weights_flops(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
    return _matmul_flops(q, k)[0]


@register_flop_formula(torch.ops.fuseattn.shifted_products)
def _shifted_flops(left: torch.Size, right: torch.Size, first: int, queries: int, keys: int, **_: Any) -> int:
    return 2 * math.prod(left) * keys


@register_flop_formula(torch.ops.fuseattn.attention_backward)
def _backward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *others: Any, **_: Any) -> int:
    """The scores again, dP unless V alone learns, and one matmul for each of dQ, dK and dV that is wanted."""
    d_q, d_k, d_v, *d_tensors = others[-1]
    d_p = d_q or d_k or any(d_tensors)
    like_scores, like_output = _matmul_flops(q, v)
    return like_scores * (1 + d_q + d_k) + like_output * (d_p + d_v)
