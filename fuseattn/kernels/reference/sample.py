"""A few of a call's results by the reference, to tell whether a kernel works at all on a GPU where it is new."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...ir.derivatives import derivative
from ...ir.expr import SCORE
from ...ir.training import is_core
from ..backward.call import Backward
from ..call import Call
from . import backward, forward
from .blocks import Rows, all_rows

_QUERIES = 128  # in each of three places
# Far above what rounding gives, since a false alarm would cost the kernel. A wrong build is wrong by far more.
# Beside an attention sink, the 16-bit result alone puts dQ off by a sixth.
_TOLERANCE, _FP8_TOLERANCE, _GRADIENT_TOLERANCE = 0.05, 0.25, 0.3
_DELTA_NOISE = 2.0**-7  # four times bfloat16's rounding


class Sample:
    """Of the forward pass, the first, middle and last queries. Of the backward pass, the last head of K and V."""

    def __init__(self, call: Call | Backward) -> None:
        self._call = call
        with torch.autocast(call.device.type, enabled=False):
            self._expected = _expected_rows(call) if isinstance(call, Call) else _expected_gradients(call)
        sizes = [float(x.nan_to_num(0, 0, 0).norm()) for x in self._expected]
        if isinstance(call, Call):
            self._limits = [size * (_FP8_TOLERANCE if call.policy.fp8 else _TOLERANCE) for size in sizes]
        else:
            self._limits = [size * _GRADIENT_TOLERANCE + noise for size, noise in zip(sizes, _noise(call), strict=True)]
        # Not so for a warm-up on zeros or NaNs, nor while a loss scaler is finding its range.
        self.is_telling = bool(sizes and sizes[0]) and _is_in_range(call, self._expected)

    def agrees_with(self, launch: Callable[[Any], None]) -> bool:
        """Wherever the reference is finite: it spreads a NaN at a masked position, and a kernel need not."""
        call = self._call
        for result in (call.out, call.row_out) if isinstance(call, Call) else call.gradients:
            result.fill_(math.nan)  # or an earlier kernel's work would pass for this one's
        launch(call)
        found = _joined([_results_in(call, x) for x in _places(call)]) if isinstance(call, Call) else _last_heads(call)
        errors = ((x - y).where(y.isfinite(), 0).norm() for x, y in zip(found, self._expected, strict=True))
        return all(error <= limit for error, limit in zip(errors, self._limits, strict=True))


def _is_in_range(call: Call | Backward, expected: list[Tensor]) -> bool:
    """Whether float16 holds the results well, and the gradients of the scores on the way."""
    site = call if isinstance(call, Call) else call.forward
    if torch.float16 not in (site.q.dtype, site.v.dtype, site.out.dtype):
        return True
    limits, largest = torch.finfo(torch.float16), [_largest(x) for x in (expected[:1] if call is site else expected)]
    if isinstance(call, Backward):
        largest.append(_largest(call.d_out[-1, -1]) * _largest(site.v[-1, -1]) * site.v.shape[4] ** 0.5)
    return all(16 * limits.tiny < x < limits.max / 4 for x in largest)


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, math.inf, math.inf).abs().max())


def _noise(call: Backward) -> list[float]:
    """What the rounding of a row's `delta` gives a gradient that may be zero, as it is where all values are alike."""
    site = call.forward
    d_out, q, k, v = (x[-1, -1].float().nan_to_num(0, 0, 0) for x in (call.d_out, site.q, site.k, site.v))
    in_scores = _DELTA_NOISE * abs(derivative(site.spec.score, SCORE).factor) * d_out.norm() * v.square().mean().sqrt()
    in_k, in_q = (float(in_scores * x.square().sum(-1).mean().sqrt()) for x in (q, k))
    return [noise for noise, d in zip((0.0, in_k, in_q), (call.d_v, call.d_k, call.d_q), strict=True) if d is not None]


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
    if is_core(call.spec):  # its maximum is any point near the true one, and with no softmax is unused
        row_max, row_sum = statistics.split(1, -1)
        statistics = row_max + row_sum.log() if call.spec.has_softmax else row_sum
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
