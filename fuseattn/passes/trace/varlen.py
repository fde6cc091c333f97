"""Decomposes a call of `varlen_attn`: each query sees a range of the packed keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .decompositions import Arguments, Once, Results, scaled_dots, with_heads_of


def decomposed(once: Once, a: Arguments) -> Results:
    """The result and the log-sum-exp."""
    if a.get("seqused_k") is not None or a.get("block_table") is not None or torch.version.hip:
        return None  # the unused part of such a cache may hold NaNs, which torch's kernel never reads
    q, k, v = (a[name].transpose(0, 1) for name in ("query", "key", "value"))
    before, after = map(int, a["window_size"] or (-1, -1))
    first, last = once(_visible_keys, a["cu_seq_q"], a["cu_seq_k"], q.shape[1], before, 0 if a["is_causal"] else after)
    key = torch.arange(k.shape[1], device=q.device)
    visible = (first[:, None] <= key) & (key <= last[:, None])
    scores = scaled_dots(q, with_heads_of(q, k), a["scale"]).where(visible, -math.inf)
    out = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ with_heads_of(q, v)
    # As in FlashAttention, the log-sum-exp takes no gradient, and is +inf for a query that sees no key.
    lse = scores.detach().logsumexp(-1)
    return out.transpose(0, 1), lse.where(lse != -math.inf, math.inf)


def _visible_keys(
    query_bounds: Tensor, key_bounds: Tensor, queries: int, before: int, after: int
) -> tuple[Tensor, ...]:
    """The first and the last for each query. A window lies around the diagonal that ends at a sequence's last key."""
    query, ends = torch.arange(queries, device=query_bounds.device, dtype=torch.int32), query_bounds[1:]
    # Widened for the sake of a copy: on a GPU, Inductor's `searchsorted` ignores the offset of a view.
    sequence = torch.searchsorted(ends.long(), query.long(), right=True).clamp(max=ends.shape[0] - 1)
    first, last = key_bounds[sequence], key_bounds[sequence + 1] - 1
    diagonal = query + (last + 1 - ends[sequence])
    first = first if before < 0 else first.maximum(diagonal - before)
    last = last if after < 0 else last.minimum(diagonal + after)
    return first, last.where((query_bounds[0] <= query) & (query < ends[-1]), -1)
