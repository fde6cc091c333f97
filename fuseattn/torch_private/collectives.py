"""torch.distributed's functional collectives, on a group that is known by its name. Each result must be awaited."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def all_to_all(flat: Tensor, received: Sequence[int], sent: Sequence[int], group: str) -> Tensor:
    """The counts are of elements, for each rank."""
    return torch.ops._c10d_functional.all_to_all_single(flat, [*received], [*sent], group)


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    """Along the first axis."""
    return torch.ops._c10d_functional.all_gather_into_tensor(tensor.contiguous(), ranks, group)


def all_sum(tensor: Tensor, group: str) -> Tensor:
    return torch.ops._c10d_functional.all_reduce(tensor.contiguous(), "sum", group)


def awaited(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)
