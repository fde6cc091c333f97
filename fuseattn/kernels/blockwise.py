"""Evaluates a call with torch operators, a block of queries at a time, in memory linear in the lengths."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir.evaluate import evaluate
from ..ir.expr import TRUE
from ..ir.masks import find_mask
from ..ir.tiles import key_ranges
from .call import Call

_BLOCK_SCORES = {"cpu": 2**19}  # to stay in a core's cache
_BLOCK_SCORES_ELSEWHERE = 2**24
_BLOCK_QUERIES = 128


@dataclass(frozen=True)
class Block:
    """Some queries and the keys that they visit. The tensors are in float32."""

    rows: tuple[slice, ...]  # of the batch, the heads, the group and the queries
    keys: slice
    leaves: dict[str, Tensor]
    q: Tensor
    k: Tensor  # like `v`, it has no axis for the group
    v: Tensor
    scores: Tensor


def run(call: Call) -> None:
    with torch.autocast(call.q.device.type, enabled=False):
        for block in blocks(call):
            _run_block(call, block)
    if call.copy is not None:
        call.copy.copy_(call.out)


def blocks(call: Call) -> Iterator[Block]:
    room = max(1, _BLOCK_SCORES.get(call.q.device.type, _BLOCK_SCORES_ELSEWHERE) // call.k.shape[3])
    rows = min(call.q.shape[3], _BLOCK_QUERIES, max(room, 16))
    steps = [rows]
    room = max(1, room // rows)
    for size in reversed(call.q.shape[:3]):
        steps.insert(0, min(size, room))
        room //= steps[0]
    if call.spec.batch_invariant:
        steps = [1, 1, 1, _BLOCK_QUERIES]
    cuts = [
        [slice(at, min(at + step, size)) for at in range(0, size, step)]
        for size, step in zip(call.q.shape, steps, strict=False)
    ]
    for batch, head in itertools.product(*cuts[:2]):
        k, v = (_operand(call, n, (batch, head, slice(0, 1), slice(0, call.k.shape[3])))[:, :, 0] for n in (1, 2))
        k = torch.cat([v, k], -1) if call.spec.latent else k
        for group, query in itertools.product(*cuts[2:]):
            yield _block(call, (batch, head, group, query), k, v)


def _operand(call: Call, which: int, block: tuple[slice, ...]) -> Tensor:
    """A block of Q, K or V, in float32."""
    given, row = (call.q, call.k, call.v)[which][block], call.spec.operands[which]
    if row is None:
        return given.float()
    names = ("batch", "head", "group", "key" if which else "query", "feature")
    cuts = (*block, slice(0, given.shape[4]))
    leaves = {name: along(axis, cut, given.device) for axis, (name, cut) in enumerate(zip(names, cuts, strict=True))}
    return evaluate(row, leaves, call.captured, given.device).to(given.dtype).float().expand_as(given)


def _block(call: Call, rows: tuple[slice, ...], k: Tensor, v: Tensor) -> Block:
    device = call.q.device
    names = ("batch", "head", "group", "query")
    leaves = {name: along(axis, cut, device) for axis, (name, cut) in enumerate(zip(names, rows, strict=True))}
    visited = _visited_keys(call, rows[3], leaves)
    q, k, v = _operand(call, 0, rows), k[:, :, visited], v[:, :, visited]
    dots = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4])
    leaves |= {"key": along(4, visited, device), "score": dots}
    return Block(
        rows, visited, leaves, q, k, v, evaluate(call.spec.score, leaves, call.captured, device).expand_as(dots)
    )


def _run_block(call: Call, block: Block) -> None:
    device = call.q.device
    row_max = block.scores.amax(-1, keepdim=True)
    weights = (block.scores - row_max.masked_fill(row_max == -math.inf, 0.0)).exp_()
    row_sum = weights.sum(-1, keepdim=True)
    if call.spec.kept is not None:
        weights *= evaluate(call.spec.kept, block.leaves, call.captured, device)
    leaves = block.leaves | {
        "row_max": row_max,
        "row_sum": row_sum,
        "weighted": (weights.flatten(2, 3) @ block.v).unflatten(2, block.q.shape[2:4]),
        "feature": along(4, slice(0, block.v.shape[-1]), device),
    }
    call.out[block.rows] = evaluate(call.spec.output, leaves, call.captured, device)
    for n, expr in enumerate(call.spec.row_outputs):
        call.row_out[(*block.rows, slice(n, n + 1))] = evaluate(expr, leaves, call.captured, device)


def along(axis: int, cut: slice, device: torch.device) -> Tensor:
    return torch.arange(cut.start, cut.stop, device=device).view([-1 if n == axis else 1 for n in range(5)])


def _visited_keys(call: Call, queries: slice, leaves: dict[str, Tensor]) -> slice:
    keys = call.k.shape[3]
    if call.q.device.type != "cpu":
        return slice(0, keys)  # reading a bound would synchronise
    if call.spec.batch_invariant:
        return _visible_keys(call, leaves)
    sizes = {"first_query": queries.start, "last_query": queries.stop - 1, "queries": call.q.shape[3], "keys": keys}
    leaves = leaves | {name: torch.tensor(size) for name, size in sizes.items()}
    visit = key_ranges(find_mask(call.spec.score)).visit
    starts, stops = (evaluate(end, leaves, call.captured, call.q.device) for end in visit)
    start = min(int(starts.min()), keys - 1)
    return slice(start, max(int(stops.max()), start + 1))


def _visible_keys(call: Call, leaves: dict[str, Tensor]) -> slice:
    """From the first to the last, so that padding does not change the shapes of the matmuls, and so their bits."""
    mask, keys = find_mask(call.spec.score), call.k.shape[3]
    leaves = leaves | {"key": along(4, slice(0, keys), call.q.device)}
    keep, anchor = (evaluate(x, leaves, call.captured, call.q.device) for x in (mask.keep, mask.anchor or TRUE))
    visible = (keep & (leaves["key"] >= 0)).flatten(0, 3).any(0).nonzero()
    return slice(int(visible[0]), int(visible[-1]) + 1) if len(visible) and anchor.any(-1).all() else slice(0, keys)
