"""One call of the backward operator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ...ir.derivatives import learned_loads
from ...ir.expr import Expr
from ..call import Call


@dataclass(frozen=True)
class Backward:
    forward: Call  # its row outputs are the statistics: a point near the maximum, and the sum from there
    d_out: Tensor  # in the type of V
    d_sum: Tensor | None
    # The gradients to fill, where they are wanted. Those of the captured tensors are contiguous, and listed by slot.
    d_q: Tensor | None
    d_k: Tensor | None
    d_v: Tensor | None
    d_tensors: Mapping[int, Tensor]

    @property
    def learned(self) -> list[Expr]:
        return [load for load in learned_loads(self.forward.spec.score) if load.value in self.d_tensors]

    @property
    def gradients(self) -> list[Tensor]:
        return [*(d for d in (self.d_q, self.d_k, self.d_v) if d is not None), *self.d_tensors.values()]
