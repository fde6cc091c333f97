"""A few of a call's results by the reference, to tell whether a kernel works at all on a GPU where it is new."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...ir.training import is_core
from ..backward.call import Backward
from ..call import Call
from . import backward, forward
from .blocks import Rows, all_rows

_QUERIES = 128  # in each of three places
# Far above what rounding gives, since a false alarm would cost the kernel. A wrong build is wrong by far more.
# Beside an attention sink, the 16-bit result alone puts dQ off by a sixth.
_TOLERANCE, _FP8_TOLERANCE, _GRADIENT_TOLERANCE = 0.05, 0.25, 0.3
_NOISE = 0.01  # of the largest gradient, since another may be zero but for rounding


class Sample:
    """Of the forward pass, the first, middle and last queries. Of the backward pass, the last head of K and V."""

    def __init__(self, call: Call | Backward) -> None:
        self._call = call
        with torch.autocast(call.device.type, enabled=False):
            self._expected = _expected_rows(call) if isinstance(call, Call) else _expected_gradients(call)
        self._sizes = [float(x.nan_to_num(0, 0, 0).norm()) for x in self._expected]

    @property
    def is_telling(self) -> bool:
        """Not so for a warm-up on zeros, or on NaNs."""
        return bool(self._sizes and self._sizes[0])

    def agrees_with(self, launch: Callable[[Any], None]) -> bool:
        """Wherever the reference is finite: it spreads a NaN at a masked position, and a kernel need not."""
        call = self._call
        for result in (call.out, call.row_out) if isinstance(call, Call) else call.gradients:
            result.fill_(math.nan)  # or an earlier kernel's work would pass for this one's
        launch(call)
        if isinstance(call, Call):
            found = _joined([_results_in(call, rows) for rows in _places(call)])
            limits = [size * (_FP8_TOLERANCE if call.policy.fp8 else _TOLERANCE) for size in self._sizes]
        else:
            found = _last_heads(call)
            limits = [size * _GRADIENT_TOLERANCE + max(self._sizes) * _NOISE for size in self._sizes]
        errors = ((x - y).where(y.isfinite(), 0).norm() for x, y in zip(found, self._expected, strict=True))
        return all(error <= limit for error, limit in zip(errors, limits, strict=True))


def _places(call: Call) -> list[Rows]:
    batch, heads, group, queries = call.q.shape[:4]
    count = min(queries, _QUERIES)

    def part(size: int, length: int, halves: int) -> slice:
        return slice(start := (size - length) * halves // 2, start + length)

    return [(part(batch, 1, n), part(heads, 1, n), part(group, 1, n), part(queries, count, n)) for n in range(3)]


def _expected_rows(call: Call) -> list[Tensor]:
    scratch, parts = replace(call, out=_one_head(call.out, 3), row_out=_one_head(call.row_out, 3)), []
    for rows in _places(call):
        forward.by_blocks(scratch, rows)
        parts.append(_results_in(scratch, rows))
    return _joined(parts)


def _results_in(call: Call, rows: Rows) -> list[Tensor]:
    out, statistics = call.out[rows].double(), call.row_out[rows][..., : len(call.spec.row_outputs)].double()
    if is_core(call.spec) and call.spec.has_softmax:  # any point near the maximum will do
        statistics = statistics[..., :1] + statistics[..., 1:].log()
    return [out, statistics]


def _joined(parts: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(results) for results in zip(*parts, strict=True)]


def _expected_gradients(call: Backward) -> list[Tensor]:
    """Not those of learned tensors, which sum over the heads."""
    d_q, d_k, d_v = (None if d is None else _one_head(d, 2, torch.float32) for d in (call.d_q, call.d_k, call.d_v))
    totals = replace(call, d_q=d_q, d_k=d_k, d_v=d_v, d_tensors={})
    batch, heads, group, queries = all_rows(call.forward)
    backward.add_blocks(totals, (slice(batch.stop - 1, batch.stop), slice(heads.stop - 1, heads.stop), group, queries))
    return _last_heads(totals)


def _last_heads(call: Backward) -> list[Tensor]:
    return [d[-1, -1].double() for d in (call.d_v, call.d_k, call.d_q) if d is not None]


def _one_head(like: Tensor, shared_axes: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros of that shape, in which all indices of the first axes are the same memory."""
    return like.new_zeros(like.shape[shared_axes:], dtype=dtype).expand(like.shape)
