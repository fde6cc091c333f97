"""One call of the operator: its spec and its tensors."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..ir.evaluate import Captured
from ..ir.spec import Spec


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
