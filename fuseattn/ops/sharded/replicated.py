"""Every rank has all queries, as in decode. Each computes on its own keys, and only the states travel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...ir.reduction import SOFTMAX, SoftmaxState
from ...torch_private.collectives import all_gather, all_sum, awaited
from .blocks import Blocks
from .call import Part, Ranks, Upstream


class Replicated:
    def __init__(self, site: Part, q: Tensor, ranks: Ranks) -> None:
        self._blocks, self._ranks = Blocks(site, q, ranks), ranks

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The ranks merge in one order, so their results have the same bits."""
        own = torch.cat(self._blocks.state(self._ranks.rank, k, v), -1)
        states = awaited(all_gather(own[None], self._ranks.size, self._ranks.group))
        parts = (SoftmaxState(*state.split([1, 1, v.shape[4]], -1)) for state in states)
        return self._blocks.results(functools.reduce(SOFTMAX.merge, parts))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        terms = self._blocks.differentiator(upstream, wanted)(self._ranks.rank, k, v)
        is_own = (1, 2)
        return [
            x if x is None or n in is_own else awaited(all_sum(x.float(), self._ranks.group))
            for n, x in enumerate(terms)
        ]
