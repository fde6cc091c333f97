"""One call of the backward operator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...ir.derivatives import learned_loads
from ...ir.expr import Expr
from ..call import Call, layout_of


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

    variant: ClassVar[str] = "backward"

    @property
    def device(self) -> torch.device:
        return self.d_out.device

    @property
    def dtype(self) -> torch.dtype:
        return self.forward.dtype

    @property
    def learned(self) -> list[Expr]:
        return [load for load in learned_loads(self.forward.spec.score) if load.slot in self.d_tensors]

    @property
    def gradients(self) -> list[Tensor]:
        return [*(d for d in (self.d_q, self.d_k, self.d_v) if d is not None), *self.d_tensors.values()]

    def bindings(self) -> dict[str, Any]:
        gradients = {"d_out": self.d_out, "d_sum": self.d_sum, "d_q": self.d_q, "d_k": self.d_k, "d_v": self.d_v}
        return self.forward.bindings() | gradients | {f"d_tensor{slot}": d for slot, d in self.d_tensors.items()}

    def cache_key(self) -> Hashable:
        """The gradients' layouts follow from those of the forward call."""
        layouts = map(layout_of, (self.forward.out, self.forward.row_out, self.d_out, self.d_sum))
        wanted = (*(gradient is None for gradient in (self.d_q, self.d_k, self.d_v)), *self.d_tensors)
        return self.variant, self.forward.cache_key(), wanted, *layouts
