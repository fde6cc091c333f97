"""Moves a tensor from shards along one axis to shards along another, with no rank ever holding all of it.

DTensor's own redistribution gathers the whole on a CPU, and cannot make a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_private.collectives import all_to_all, awaited
from ..autograd import register_autograd
from ..registry import TAGS, library


class Shards(NamedTuple):
    axis: int
    lengths: Sequence[int]  # of each rank


def _resized(shape: Sequence[int], *changes: tuple[int, int]) -> list[int]:
    sizes = dict(changes)
    return [sizes.get(axis, size) for axis, size in enumerate(shape)]


def _empty(x: Tensor, old: Shards, new: Shards, rank: int) -> Tensor:
    shape = _resized(x.shape, (old.axis, sum(old.lengths)), (new.axis, new.lengths[rank]))
    order = sorted(range(x.dim()), key=lambda axis: (axis == x.dim() - 1, -x.stride()[axis]))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def resharded(x: Tensor, old: Shards, new: Shards, group: str, rank: int) -> Tensor:
    pieces = x.split([*new.lengths], new.axis)
    flat = x.new_empty(x.numel())
    for piece, place in zip(pieces, flat.split([piece.numel() for piece in pieces]), strict=True):
        place.view(piece.shape).copy_(piece)
    result = _empty(x, old, new, rank)
    places = result.split([*old.lengths], old.axis)
    counts = [math.prod(place.shape) for place in places]
    received = awaited(all_to_all(flat, counts, [piece.numel() for piece in pieces], group))
    for place, piece in zip(places, received.split(counts), strict=True):
        place.copy_(piece.view(place.shape))
    return result


def _reshard(x: Tensor, old_axis: int, old: list[int], new_axis: int, new: list[int], group: str, rank: int) -> Tensor:
    return resharded(x, Shards(old_axis, old), Shards(new_axis, new), group, rank)


def _fake(x: Tensor, old_axis: int, old: list[int], new_axis: int, new: list[int], group: str, rank: int) -> Tensor:
    return _empty(x, Shards(old_axis, old), Shards(new_axis, new), rank)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, old_axis, old, new_axis, new, group, rank = inputs
    ctx.inverse = new_axis, new, old_axis, old, group, rank


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return torch.ops.fuseattn.reshard(gradient, *ctx.inverse), *[None] * 6


def _as_partial(x: Tensor, rank: int) -> Tensor:
    """One term of a sum over the ranks, all of which hold `x` and want its whole gradient."""
    return torch.zeros_like(x) if rank else x.clone()


_SCHEMA = "reshard(Tensor x, int old_axis, SymInt[] old, int new_axis, SymInt[] new, str group, int rank) -> Tensor"
library.define(_SCHEMA, tags=TAGS)
library.impl("reshard", _reshard, "CompositeExplicitAutograd")
torch.library.register_fake("fuseattn::reshard", _fake, lib=library)
register_autograd(library, "reshard", _differentiate, _save)
library.define("as_partial(Tensor x, int rank) -> Tensor", tags=TAGS)
library.impl("as_partial", _as_partial, "CompositeExplicitAutograd")
torch.library.register_fake("fuseattn::as_partial", lambda x, _: torch.empty_like(x), lib=library)
register_autograd(library, "as_partial", lambda _, gradient: (gradient, None))
