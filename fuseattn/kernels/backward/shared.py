"""What the launches of the backward kernels share. As in the forward pass, a prepared launch keeps no tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...cost.backward import SCHEDULE_TILE, BackwardPlan, Tiling
from ...cost.problem import ceil_div, power_of_two
from ...ir.training import row_words
from ..devices import float32_precision
from .call import Backward
from .schedule import Schedules, is_masked, is_worth_a_schedule


@dataclass(frozen=True)
class Prepared:
    """What the first kernels of a call leave for the others."""

    captured: tuple[Any, ...]
    words: Tensor
    schedules: Schedules | None
    sums: Tensor | None  # for dQ, where the Hopper kernel adds to it
    claimed: Tensor | None


Stage = Callable[[Backward, Prepared], None]


@dataclass(frozen=True)
class Heads:
    """The constants that every portable kernel is compiled for."""

    ragged: bool  # whether a tile can reach past the last query or key
    scheduled: bool
    key_size: int
    key_width: int
    value_size: int
    value_width: int
    precision: str


@dataclass(frozen=True)
class Walks(Heads):
    owned: int
    step: int
    masks: bool
    heads: int  # of a group, that one program takes
    query_splits: int


def is_ragged(like: Backward) -> bool:
    return any(length % SCHEDULE_TILE for length in (like.forward.q.shape[3], like.forward.k.shape[3]))


def heads_of(like: Backward) -> Heads:
    key_size, value_size = like.forward.k.shape[4], like.forward.v.shape[4]
    sizes = key_size, power_of_two(key_size), value_size, power_of_two(value_size)
    return Heads(is_ragged(like), is_worth_a_schedule(like.forward), *sizes, float32_precision())


def walks_of(like: Backward, plan: BackwardPlan, tiling: Tiling) -> Walks:
    return Walks(
        **vars(heads_of(like)),
        owned=tiling.owned,
        step=tiling.step,
        masks=is_masked(like.forward),
        heads=like.forward.q.shape[2] // plan.group_splits,
        query_splits=plan.query_splits,
    )


def row_grid(like: Backward) -> tuple[int, int, int, int]:
    """The heads, the group, the padded number of queries, and room for the words of a row."""
    _, heads, group, queries, _ = like.forward.q.shape
    return heads, group, ceil_div(queries, SCHEDULE_TILE) * SCHEDULE_TILE, max(3, row_words(like.forward.spec))


def for_splits(gradient: Tensor, plan: BackwardPlan) -> Tensor:
    """What the kernel writes for dK or dV: the gradient itself, or a part from each split."""
    if plan.splits == 1:
        return gradient
    return gradient.new_empty((*gradient.shape[:2], plan.splits, *gradient.shape[3:]), dtype=torch.float32)


def sum_splits(gradient: Tensor | None, parts: Tensor | None) -> None:
    if gradient is not None and parts is not None and parts is not gradient:
        gradient.copy_(parts.sum(2, keepdim=True))
