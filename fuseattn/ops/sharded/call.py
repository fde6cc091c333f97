"""One rank's call of a sharded core, and the ordinary operators on a part of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...ir.analysis.masks import find_mask
from ...ir.analysis.tiles import key_ranges
from ...ir.evaluate import Captured
from ...ir.parts import within
from ...ir.policy import Policy
from ...ir.spec import Spec
from ...ir.text import mask_text, spec_text
from ...kernels.common.layouts import sizes_read


class Ranks(NamedTuple):
    group: str
    rank: int
    queries: Sequence[int]  # of each rank, or none if every rank has them all
    keys: Sequence[int]
    bandwidth: float  # of a link, in bytes a second

    @property
    def size(self) -> int:
        return len(self.keys)


class Upstream(NamedTuple):
    """What the backward pass reads beside the operands."""

    out: Tensor
    statistics: Tensor
    d_out: Tensor
    d_statistics: Tensor | None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Upstream:
        return Upstream._make(x if x is None else function(x) for x in self)


@dataclass(frozen=True)
class Part:
    """A spec with what it captures."""

    spec: Spec
    policy: Policy
    tensors: Sequence[Tensor]
    scalars: Sequence[int]
    tile: Sequence[int]  # of a schedule, if the site is worth one

    @property
    def captured(self) -> Captured:
        return Captured(self.tensors, self.scalars)

    def of_rank(self, axis: str, lengths: Sequence[int], rank: int) -> Part:
        """With no `lengths`, the axis is not divided."""
        if not lengths:
            return self
        spec = within(self.spec, axis, len(self.scalars))
        return replace(self, spec=spec, scalars=[*self.scalars, sum(lengths[:rank])])

    def schedule(self, q: Tensor, queries: int, keys: int, tile: Sequence[int]) -> Tensor:
        mask = find_mask(self.spec.score)
        sizes = *sizes_read(q.shape, *mask.roots), queries, keys
        return torch.ops.fuseattn.tile_schedule(self.tensors, self.scalars, mask_text(mask), sizes, tile, q.device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scans = self.tile and not key_ranges(find_mask(self.spec.score)).tight
        schedule = (self.schedule(q, q.shape[3], k.shape[3], self.tile), self.tile) if scans else (None, [])
        return torch.ops.fuseattn.attention_forward(q, k, v, *self._site, *schedule, False)[:2]

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """One for each of Q, K, V and the tensors."""
        wanted = [*wanted, *[False] * (3 + len(self.tensors) - len(wanted))]
        found = iter(torch.ops.fuseattn.attention_backward(q, k, v, *self._site, *upstream, wanted))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    @property
    def _site(self) -> tuple[Sequence[Tensor], Sequence[int], str]:
        return self.tensors, self.scalars, spec_text(self.spec, self.policy)
