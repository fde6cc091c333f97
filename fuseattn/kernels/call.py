"""One call of the operator: its spec and its tensors."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..cost.problem import power_of_two
from ..ir.evaluate import Captured
from ..ir.spec import Spec

STEP_QUERIES = 8  # the most in a step of generation
_LEAST_PLANNED_KEYS = 256


@dataclass(frozen=True)
class Schedule:
    table: Tensor  # see schedule.py; an axis that the mask ignores has size one
    rows: int
    keys: int


@dataclass(frozen=True)
class Call:
    spec: Spec
    q: Tensor  # (batch, head, group, query, feature)
    k: Tensor  # (batch, head, 1, key, feature)
    v: Tensor  # (batch, head, 1, key, feature)
    captured: Captured
    out: Tensor  # (batch, head, group, query, feature)
    row_out: Tensor  # (batch, head, group, query, row output)
    schedule: Schedule | None = None
    copy: Tensor | None = None  # takes the result too, and is laid out like `out`

    @property
    def grows(self) -> bool:
        """Whether it is a step over a growing cache. One decode launch then serves a range of lengths."""
        return self.spec.grows and self.q.shape[3] <= STEP_QUERIES

    @property
    def planned_keys(self) -> int:
        """The most keys of any call that shares its launch."""
        return power_of_two(self.k.shape[3], _LEAST_PLANNED_KEYS) if self.grows else self.k.shape[3]
