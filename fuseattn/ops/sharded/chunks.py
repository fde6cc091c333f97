"""`Blocks` for ranks that hold chunks from several places. A pair of chunks that the mask hides is not computed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...cost.exchange import Deal, ShardedProblem
from ...ir.reduction import SOFTMAX, SoftmaxState
from .blocks import Blocks, Differentiator
from .call import Part, Ranks, Upstream


class ChunkedBlocks:
    def __init__(self, site: Part, q: Tensor, ranks: Ranks, chunks: ShardedProblem, deal: Deal) -> None:
        self._chunks, self._deal, self._own = chunks, deal, deal[ranks.rank]
        self._queries = {n: self._rows(n, q) for n in self._own}
        as_ranks = ranks._replace(queries=chunks.queries, keys=chunks.keys)
        self._blocks = {n: Blocks(site, x, as_ranks._replace(rank=n)) for n, x in self._queries.items()}

    def start(self, v: Tensor) -> SoftmaxState:
        return SoftmaxState(*_joined(blocks.start(v) for blocks in self._blocks.values()))

    def state(self, owner: int, k: Tensor, v: Tensor) -> SoftmaxState:
        def of_chunk(n: int) -> SoftmaxState:
            states = [self._blocks[n].state(*seen) for seen in self._seen(n, owner, k, v)]
            return functools.reduce(SOFTMAX.merge, states) if states else self._blocks[n].start(v)

        return SoftmaxState(*_joined(map(of_chunk, self._own)))

    def results(self, state: SoftmaxState) -> tuple[Tensor, Tensor]:
        states = {n: SoftmaxState(*(self._rows(n, x) for x in state)) for n in self._own}
        out, statistics = _joined(self._blocks[n].results(states[n]) for n in self._own)
        return out, statistics

    def differentiator(self, upstream: Upstream, wanted: Sequence[bool]) -> Differentiator:
        of_chunks = {
            n: blocks.differentiator(upstream.mapped(functools.partial(self._rows, n)), wanted)
            for n, blocks in self._blocks.items()
        }

        def gradients(owner: int, k: Tensor, v: Tensor) -> list[Tensor | None]:
            sums: list[dict[int | None, Tensor]] = [{} for _ in wanted]  # for an operand, by its chunk
            for n in self._own:
                for chunk, keys, values in self._seen(n, owner, k, v):
                    places = n, chunk, chunk, *[None] * (len(wanted) - 3)
                    for total, place, term in zip(sums, places, of_chunks[n](chunk, keys, values), strict=True):
                        if term is not None:
                            total[place] = total[place].float() + term if place in total else term
            operands = self._queries, self._of_owner(owner, k), self._of_owner(owner, v)
            joined = [
                torch.cat([or_zeros(total.get(n), x) for n, x in chunks.items()], 3) if total else None
                for total, chunks in zip(sums, operands, strict=False)
            ]
            return [*joined, *(total.get(None) for total in sums[3:])]

        return gradients

    def _rows(self, chunk: int, x: Tensor) -> Tensor:
        return x.split([self._chunks.queries[n] for n in self._own], 3)[self._own.index(chunk)]

    def _of_owner(self, owner: int, x: Tensor) -> dict[int, Tensor]:
        held = self._deal[owner]
        return dict(zip(held, x.split([self._chunks.keys[n] for n in held], 3), strict=True))

    def _seen(self, queries: int, owner: int, k: Tensor, v: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        keys, values = self._of_owner(owner, k), self._of_owner(owner, v)
        return [(n, keys[n], values[n]) for n in keys if self._chunks.shares[queries][n]]


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient.to(like.dtype)


def _joined(chunks: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts, 3) for parts in zip(*chunks, strict=True)]
