"""A rank's queries against one rank's keys at a time, and what turns the merged states into a core's results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...ir.expr import Expr
from ...ir.parts import given_statistics, unnormalised
from ...ir.reduction import SOFTMAX, SoftmaxState
from ...ir.training import row_factor
from .call import Part, Ranks, Upstream

Differentiator = Callable[[int, Tensor, Tensor], list[Tensor | None]]  # from an owner and its K and V, to gradients


class Blocks:
    def __init__(self, site: Part, q: Tensor, ranks: Ranks) -> None:
        self._rows, self._q, self._keys = site.of_rank("query", ranks.queries, ranks.rank), q, ranks.keys

    def start(self, v: Tensor) -> SoftmaxState:
        return SOFTMAX.start((*self._q.shape[:4], v.shape[4]), self._q.device)

    def state(self, owner: int, k: Tensor, v: Tensor) -> SoftmaxState:
        part = self._rows.of_rank("key", self._keys, owner)
        weighted, statistics = replace(part, spec=unnormalised(part.spec)).forward(self._q, k, v)
        row_max, row_sum = statistics.split(1, -1)
        return SoftmaxState(row_max if part.spec.has_softmax else torch.zeros_like(row_max), row_sum, weighted)

    def results(self, state: SoftmaxState) -> tuple[Tensor, Tensor]:
        return self._of_rows(self._rows.spec.output, state), torch.cat([state.row_max, state.row_sum], -1)

    def differentiator(self, upstream: Upstream, wanted: Sequence[bool]) -> Differentiator:
        rows, upstream = self._with_statistics(upstream) if self._rows.spec.has_softmax else ([], upstream)

        def gradients(owner: int, k: Tensor, v: Tensor) -> list[Tensor | None]:
            part = self._rows.of_rank("key", self._keys, owner)
            if rows:
                spec = given_statistics(part.spec, len(part.tensors))
                part = replace(part, spec=spec, tensors=[*part.tensors, *rows])
            return part.backward(self._q, k, v, upstream, wanted)[: len(wanted)]

        return gradients

    def _with_statistics(self, upstream: Upstream) -> tuple[list[Tensor], Upstream]:
        """What `given_statistics` takes. With no softmax, a row's `delta` is minus the gradient of its sum."""
        row_max, row_sum = upstream.statistics.split(1, -1)
        factor = self._of_rows(row_factor(self._rows.spec), SoftmaxState(row_max, row_sum, row_sum))
        d_sum = -(upstream.out.float() * upstream.d_out).sum(-1, keepdim=True) / row_sum
        if upstream.d_statistics is not None:
            d_sum += upstream.d_statistics[..., 1:]
        is_idle = (row_sum == 0) | (factor == 0)
        rows = [row_max.masked_fill(row_max == -math.inf, 0)[..., 0], factor.masked_fill(is_idle, 0)[..., 0]]
        d_statistics = torch.nn.functional.pad((d_sum / factor).masked_fill(is_idle, 0), (1, 0))
        return rows, upstream._replace(d_statistics=d_statistics)

    def _of_rows(self, expr: Expr, state: SoftmaxState) -> Tensor:
        axes = enumerate(zip(("batch", "head", "group", "query"), self._q.shape, strict=False))
        indices = {name: torch.arange(size, device=self._q.device).view(-1, *[1] * (4 - n)) for n, (name, size) in axes}
        return SOFTMAX.finish(state, expr, indices, self._rows.captured).expand(state.accumulator.shape)
