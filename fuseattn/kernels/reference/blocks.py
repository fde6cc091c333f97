"""Divides a call into blocks of queries, whose scores torch operators compute in memory linear in the lengths."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ir.analysis.masks import find_mask
from ...ir.analysis.tiles import key_ranges
from ...ir.evaluate import evaluate
from ...ir.expr import TRUE
from ...ir.reduction import SOFTMAX, SoftmaxState
from ...ir.residual import FIRST_WORD, encode_residual, residual_shift
from ...ir.weights import as_computed
from ..call import Call

_BLOCK_SCORES = {"cpu": 2**19}  # to stay in a core's cache
_BLOCK_SCORES_ELSEWHERE = 2**24
_BLOCK_QUERIES = 128
_ROW_AXES = ("batch", "head", "group", "query")
Rows = tuple[slice, slice, slice, slice]  # of the batch, the heads, the group and the queries


@dataclass(frozen=True)
class Block:
    """Some queries and the keys that they visit. The tensors are in float32."""

    rows: Rows
    keys: slice
    leaves: dict[str, Tensor]
    q: Tensor
    k: Tensor  # like `v`, it has no axis for the group
    v: Tensor
    scores: Tensor  # or with no softmax, the weights


def all_rows(call: Call) -> Rows:
    batch, heads, group, queries = (slice(0, size) for size in call.q.shape[:4])
    return batch, heads, group, queries


def cuts(whole: slice, step: int) -> list[slice]:
    return [slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step)]


def blocks(call: Call, within: Rows) -> Iterator[Block]:
    room = max(1, _BLOCK_SCORES.get(call.q.device.type, _BLOCK_SCORES_ELSEWHERE) // call.k.shape[3])
    rows = min(call.q.shape[3], _BLOCK_QUERIES, max(room, 16))
    steps = [rows]
    room = max(1, room // rows)
    for size in reversed(call.q.shape[:3]):
        steps.insert(0, min(size, room))
        room //= steps[0]
    if call.policy.batch_invariant:
        steps = [1, 1, 1, _BLOCK_QUERIES]
    batches, heads, groups, queries = map(cuts, within, steps)
    for batch, head in itertools.product(batches, heads):
        k, v = (
            operand(call, n, (batch, head, slice(0, 1), slice(0, call.k.shape[3])))[:, :, 0].float() for n in (1, 2)
        )
        k = torch.cat([v, k], -1) if call.spec.latent else k
        for group, query in itertools.product(groups, queries):
            yield _block(call, (batch, head, group, query), k, v)


def operand(call: Call, which: int, block: Rows) -> Tensor:
    """A block of Q, K or V."""
    given, row = (call.q, call.k, call.v)[which][block], call.spec.operands[which]
    if row is None:
        return given
    names = ("batch", "head", "group", "key" if which else "query", "feature")
    spans = (*block, slice(0, given.shape[4]))
    leaves = {name: along(axis, cut, given.device) for axis, (name, cut) in enumerate(zip(names, spans, strict=True))}
    return evaluate(row, leaves, call.captured, given.device).to(given.dtype).expand_as(given)


def _block(call: Call, rows: Rows, k: Tensor, v: Tensor) -> Block:
    device = call.device
    leaves = indices_of(rows, device)
    visited = visited_keys(call, rows[3], leaves)
    q, k, v = operand(call, 0, rows).float(), k[:, :, visited], v[:, :, visited]
    dots = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4])
    leaves |= {"key": along(4, visited, device), "score": dots}
    scores = evaluate(as_computed(call.spec.score), leaves, call.captured, device)
    return Block(rows, visited, leaves, q, k, v, scores.expand_as(dots))


def store_results(call: Call, rows: Rows, state: SoftmaxState) -> None:
    spec = call.spec
    indices = indices_of(rows, call.device) | {"feature": along(4, slice(0, call.v.shape[4]), call.device)}
    call.out[rows] = result = SOFTMAX.finish(state, spec.output, indices, call.captured)
    if residual_shift(spec):
        call.row_out[(*rows, slice(FIRST_WORD, None))] = encode_residual(spec, result)
    for n, expr in enumerate(spec.row_outputs):
        call.row_out[(*rows, slice(n, n + 1))] = SOFTMAX.finish(state, expr, indices, call.captured)


def indices_of(rows: Rows, device: torch.device, wanted: Container[str] = _ROW_AXES) -> dict[str, Tensor]:
    return {name: along(axis, rows[axis], device) for axis, name in enumerate(_ROW_AXES) if name in wanted}


def along(axis: int, cut: slice, device: torch.device) -> Tensor:
    return torch.arange(cut.start, cut.stop, device=device).view([-1 if n == axis else 1 for n in range(5)])


def visited_keys(call: Call, queries: slice, leaves: dict[str, Tensor]) -> slice:
    keys = call.k.shape[3]
    if call.q.device.type != "cpu":
        return slice(0, keys)  # reading a bound would synchronise
    if call.policy.batch_invariant:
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


def with_contiguous_rows(x: Tensor) -> Tensor:
    """torch's fused kernel takes that for granted, also of its results, whose axes follow the operands' strides."""
    overlaps = any(
        size > 1 and 0 < stride < x.shape[-1] for size, stride in zip(x.shape[:-1], x.stride(), strict=False)
    )
    is_fit = x.stride(-1) == 1 and x.stride(-2) >= x.shape[-1] and not overlaps
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)
