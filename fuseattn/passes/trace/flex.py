"""Decomposes a call of `flex_attention`. Its `score_mod` and `mask_mod` are traced as any other scores are."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .decompositions import Once, scaled_dots, with_heads_of
from .refusal import Refusal

_NO_BLOCKS = 2**30  # the block size of a call without a `block_mask`
_LOG2_E = math.log2(math.e)


class _Listed(NamedTuple):
    """Blocks of keys, for each (batch, head, block of queries)."""

    counts: Tensor
    indices: Tensor


class _BlockMask(NamedTuple):
    lists: list[_Listed]  # of the partly masked blocks, and perhaps of the full ones
    block: tuple[int, int]  # queries and keys
    mask_mod: fx.GraphModule


def _block_mask(flat: Sequence[Any]) -> _BlockMask:
    """From `BlockMask.as_tuple()`. The fields in between, such as the transposed lists, depend on the version."""
    _, _, counts, indices, full_counts, full_indices, *_, queries, keys, mask_mod = flat
    lists = [_Listed(counts, indices)] + [_Listed(full_counts, full_indices)] * (full_counts is not None)
    return _BlockMask(lists, (int(queries), int(keys)), mask_mod)


def decomposed(
    once: Once,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_mod_buffers: Sequence[Any] = (),
    mask_mod_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum, both in base two."""
    mask = _block_mask(block_mask)
    has_blocks = mask.block[1] < _NO_BLOCKS
    if has_blocks and k.shape[0] != q.shape[0]:
        raise Refusal("its batch shares one pool of keys, which each sequence would have to scan")
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        k, v = (with_heads_of(q, x).expand(q.shape[0], -1, -1, -1) for x in (k, v))
        dots = scaled_dots(q, k, scale)
        indices = [torch.arange(size, device=q.device) for size in dots.shape]
        visible = _at_every_index(mask.mask_mod, (), indices, mask_mod_buffers)
        if has_blocks:
            visible = visible & _in_listed_blocks(once, mask, *dots.shape[2:])
        scores = _at_every_index(score_mod, (dots,), indices, score_mod_buffers)
        scores = scores.to(dots.dtype).where(visible, -math.inf)
        out = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ v
        return out, scores.logsumexp(-1) * _LOG2_E, scores.detach().amax(-1) * _LOG2_E


def _in_listed_blocks(once: Once, mask: _BlockMask, queries: int, keys: int) -> Tensor:
    """torch's compiled kernel visits no others, whatever `mask_mod` says."""
    rows, columns = mask.block
    by_row = once(_table, mask.lists, (keys + columns - 1) // columns).repeat_interleave(rows, 2)[:, :, :queries]
    return by_row.repeat_interleave(columns, 3)[..., :keys]


def _table(lists: Sequence[_Listed], blocks: int) -> Tensor:
    """Whether each block of keys is listed. One more column takes the entries past a list's end."""

    def entries(listed: _Listed) -> Tensor:
        counts, indices = listed
        exists = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        return indices.long().where(exists, blocks).clamp(0, blocks)

    chosen = torch.cat([*map(entries, lists)], -1)
    return chosen.new_zeros((*chosen.shape[:-1], blocks + 1), dtype=torch.bool).scatter(-1, chosen, True)


def _at_every_index(
    function: fx.GraphModule, scores: tuple[Tensor, ...], indices: Sequence[Tensor], buffers: Sequence[Any]
) -> Tensor:
    """`function` takes any score, the batch, head, query and key, and its buffers."""
    mapped = _OnOneElement(function).run
    for axis in reversed(range(len(indices))):
        along = (0 if n == axis else None for n in range(len(indices)))
        mapped = torch.vmap(mapped, (*[0] * len(scores), *along, *[None] * len(buffers)))
    result = mapped(*scores, *indices, *buffers)
    return result if isinstance(result, Tensor) else result[0]


class _OnOneElement(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem and isinstance(args[0], Tensor):
            return _indexed(*args)
        return super().call_function(target, args, kwargs)


def _indexed(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, which itself would read an index of no dimensions on the host."""
    index = index if isinstance(index, (tuple, list)) else (index,)
    if not any(isinstance(part, Tensor) for part in index):
        return tensor[tuple(index)]
    if any(part is None or part is Ellipsis for part in index):
        raise Refusal("its score_mod or mask_mod indexes with None or ... beside a tensor")
    sliced = tensor[tuple(slice(None) if isinstance(part, Tensor) else part for part in index)]
    kept = [part if isinstance(part, Tensor) else None for part in index if isinstance(part, (Tensor, slice))]
    return torch.ops.aten.index(sliced, kept)
