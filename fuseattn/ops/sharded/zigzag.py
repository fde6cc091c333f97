"""Deals each rank an early and a late chunk of the sequence, so that a ring's causal work is even."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...cost.exchange import Deal, ShardedProblem, in_order, in_zigzag
from ...ir.dtypes import TORCH_DTYPES
from ...torch_private.collectives import all_to_all, awaited
from .call import Part, Ranks, Upstream
from .chunks import ChunkedBlocks, or_zeros
from .ring import Ring


class Zigzag:
    def __init__(self, site: Part, ranks: Ranks, chunks: ShardedProblem) -> None:
        self._site, self._ranks, self._chunks = site, ranks, chunks
        self._usual, self._deal = in_order(ranks.size), in_zigzag(ranks.size)
        self._lengths = chunks.queries, chunks.keys, chunks.keys  # of Q, K and V

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = map(self._dealt, (q, k, v), self._lengths)
        out, statistics = self._ring(q).forward(q, k, v)
        out = out.to(TORCH_DTYPES[self._site.spec.dtype])  # before it travels
        return self._back(out, self._chunks.queries), self._back(statistics, self._chunks.queries)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        q, k, v = map(self._dealt, (q, k, v), self._lengths)
        upstream = upstream.mapped(lambda x: self._dealt(x, self._chunks.queries))
        gradients = self._ring(q).backward(q, k, v, upstream, wanted)
        for n, like in enumerate((q, k, v)):
            if wanted[n]:
                gradients[n] = self._back(or_zeros(gradients[n], like), self._lengths[n])
        return gradients

    def _ring(self, q: Tensor) -> Ring:
        dealt = self._chunks.dealt(self._deal)
        ranks = self._ranks._replace(queries=dealt.queries, keys=dealt.keys)
        return Ring(ChunkedBlocks(self._site, q, ranks, self._chunks, self._deal), ranks, dealt.shares)

    def _dealt(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return _redealt(x, lengths, self._usual, self._deal, self._ranks)

    def _back(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return _redealt(x, lengths, self._deal, self._usual, self._ranks)


def _redealt(x: Tensor, lengths: Sequence[int], old: Deal, new: Deal, ranks: Ranks) -> Tensor:
    held = dict(zip(old[ranks.rank], x.split([lengths[n] for n in old[ranks.rank]], 3), strict=True))
    leaving = [[n for n in chunks if n in held] for chunks in new]
    coming = [[n for n in chunks if n in new[ranks.rank]] for chunks in old]
    row = math.prod(x.shape[:3]) * x.shape[4]
    sent, received = ([row * sum(lengths[n] for n in some) for some in by_rank] for by_rank in (leaving, coming))
    flat = torch.cat([held[n].flatten() for some in leaving for n in some])
    order = [n for some in coming for n in some]
    pieces = awaited(all_to_all(flat, received, sent, ranks.group)).split([row * lengths[n] for n in order])
    arrived = dict(zip(order, pieces, strict=True))
    return torch.cat([arrived[n].view(*x.shape[:3], lengths[n], x.shape[4]) for n in new[ranks.rank]], 3)
