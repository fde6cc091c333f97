"""The parts of a jagged tensor."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor


def packed_sequences(heads: Any) -> Hashable | None:
    """Of a tensor shaped (batch, head, ragged length, feature) with no holes: equal where the offsets are the same."""
    is_jagged = getattr(heads, "_ragged_idx", None) == 2 and heads.dim() == 4 and heads.lengths() is None
    return str(heads.shape[2]) if is_jagged else None


def with_sequences_of(heads: Any, values: Tensor) -> Tensor:
    """The values, which are shaped (token, head, feature), as a jagged tensor like `heads`."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths as nested

    extremes = {"min_seqlen": heads._maybe_min_seqlen, "max_seqlen": heads._maybe_max_seqlen}
    return nested(values, heads.offsets(), None, **extremes).transpose(1, 2)
