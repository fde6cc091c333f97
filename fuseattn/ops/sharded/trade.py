"""Trades the sequence for heads or for the batch, so that each rank runs whole attentions."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...cost.exchange import shard_lengths
from .call import Part, Ranks, Upstream
from .reshard import Shards, resharded

_AXES = ("batch", "head")


class Trade:
    def __init__(self, site: Part, q: Tensor, ranks: Ranks, axis: int) -> None:
        self._ranks, self._traded = ranks, Shards(axis, shard_lengths(q.shape[axis], ranks.size))
        self._part = site.of_rank(_AXES[axis], self._traded.lengths, ranks.rank)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, statistics = self._part.forward(*self._operands(q, k, v))
        return self._back(out, self._ranks.queries), self._back(statistics, self._ranks.queries)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        queries, keys = self._ranks.queries, self._ranks.keys
        whole = upstream.mapped(lambda x: self._whole(x, queries))
        gradients = self._part.backward(*self._operands(q, k, v), whole, wanted)
        pairs = zip(gradients, (queries, keys, keys), strict=False)
        return [*(x if x is None else self._back(x, lengths) for x, lengths in pairs), *gradients[3:]]

    def _operands(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._whole(q, self._ranks.queries), self._whole(k, self._ranks.keys), self._whole(v, self._ranks.keys)

    def _whole(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return resharded(x, Shards(3, lengths), self._traded, self._ranks.group, self._ranks.rank)

    def _back(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return resharded(x, self._traded, Shards(3, lengths), self._ranks.group, self._ranks.rank)
