"""Brings each rank the blocks of keys that its queries see, one after another, and merges their states.

At step `n` a rank's block goes straight to the rank `n` after it, if that one wants it. So a block that nobody sees is
never sent, and a sliding window talks only to its neighbour.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...ir.reduction import SOFTMAX
from ...torch_private.collectives import all_to_all, awaited
from .blocks import Blocks
from .call import Ranks, Upstream
from .chunks import ChunkedBlocks


class _Step(NamedTuple):
    """Each is None where the mask leaves that pair of ranks nothing to compute."""

    owner: int | None  # of the keys that this rank computes on
    reader: int | None  # of this rank's keys


class Ring:
    def __init__(self, blocks: Blocks | ChunkedBlocks, ranks: Ranks, shares: Sequence[Sequence[float]]) -> None:
        self._blocks, self._ranks, self._sees_own = blocks, ranks, shares[ranks.rank][ranks.rank] > 0
        self._steps = []
        for step in range(1, ranks.size):
            if any(shares[rank][rank - step] for rank in range(ranks.size)):
                owner, reader = (ranks.rank - step) % ranks.size, (ranks.rank + step) % ranks.size
                self._steps.append(
                    _Step(owner if shares[ranks.rank][owner] else None, reader if shares[reader][ranks.rank] else None)
                )

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        state = self._blocks.start(v)
        for step, block in self._visits(k, v):
            if step.owner is not None:
                state = SOFTMAX.merge(state, self._blocks.state(step.owner, *block))
        return self._blocks.results(state)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of a block go back to its owner, while the next block is computed."""
        gradients, rank = self._blocks.differentiator(upstream, wanted), self._ranks.rank
        sums: list[Tensor | None] = [None] * len(wanted)

        def add(n: int, term: Tensor | None) -> None:
            if term is not None:
                total = sums[n]
                sums[n] = term.float() if total is None else total.add_(term)

        returning: dict[int, Callable[[], Tensor | None]] = {}
        for number, (step, block) in enumerate(self._visits(k, v)):
            terms: list[Tensor | None] = [None] * len(wanted)
            if step.owner is not None:
                terms = gradients(step.owner, block[0], block[1])
            for n, arrived in returning.items():
                add(n, arrived())
            operands = [(n, x) for n, x in ((1, k), (2, v)) if wanted[n] and number > 0]
            returning = {n: self._sent(terms[n], step.owner, step.reader, x, rank) for n, x in operands}
            for n, term in enumerate(terms):
                add(n, None if n in returning else term)
        for n, arrived in returning.items():
            add(n, arrived())
        return sums

    def _visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Step, Sequence[Tensor]]]:
        """A rank's own block comes first. Each further one is on its way before the last is handed out."""
        step, block = _Step(self._ranks.rank if self._sees_own else None, None), [k, v]
        for following in self._steps:
            arriving = [self._sent(x, following.reader, following.owner, x, following.owner) for x in (k, v)]
            yield step, block
            step, block = following, [x for arrived in arriving if (x := arrived()) is not None]
        yield step, block

    def _sent(
        self, x: Tensor | None, target: int | None, source: int | None, like: Tensor, owner: int | None
    ) -> Callable[[], Tensor | None]:
        """Starts to send `x`. What it returns awaits the source's tensor, which has as many keys as the `owner`."""
        ranks = range(self._ranks.size)
        shape = (*like.shape[:3], 0 if source is None or owner is None else self._ranks.keys[owner], like.shape[4])
        flat = like.new_empty(0) if x is None or target is None else x.contiguous().view(-1)
        received, sent = [math.prod(shape) * (n == source) for n in ranks], [len(flat) * (n == target) for n in ranks]
        pending = all_to_all(flat, received, sent, self._ranks.group)

        def arrived() -> Tensor | None:
            block = awaited(pending).view(shape)
            return None if source is None else block

        return arrived
