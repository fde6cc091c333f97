"""Operators that only move data: from an index into the result to the index into the source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..trace.values import Size, Value, size_of
from .maps import ZERO, Index, Indexer

Source = tuple[Value, Index]
Rule = Callable[[Indexer, Value, Index], Source | None]


def source_of(indexer: Indexer, value: Value, index: Index) -> Source | None:
    rule = _RULES.get(value.name)
    if rule is None or value.op is None or not value.inputs or not _keeps_type(value):
        return None
    return rule(indexer, value, index)


def moves_data(value: Value) -> bool:
    return value.name in _RULES and len(value.inputs) == 1 and _keeps_type(value)


def _keeps_type(value: Value) -> bool:
    return value.inputs[0].dtype == value.dtype and value.inputs[0].fake.device == value.fake.device


def broadcast(index: Index, source: Value) -> Index:
    shape = source.shape
    trailing = index[len(index) - len(shape) :]
    return tuple(ZERO if size == 1 else position for position, size in zip(trailing, shape, strict=True))


def replaced(index: Index, axis: int, *positions: Any) -> Index:
    return (*index[:axis], *positions, *index[axis + 1 :])


def _reshaped(indexer: Indexer, value: Value, index: Index) -> Source:
    return value.inputs[0], indexer.reshape(index, value.shape, value.inputs[0].shape)


def _broadcast(_: Indexer, value: Value, index: Index) -> Source:
    return value.inputs[0], broadcast(index, value.inputs[0])


def _permuted(_: Indexer, value: Value, index: Index) -> Source:
    order = list(range(len(index)))
    if value.name == "permute":
        order = [axis % len(index) for axis in value.named["dims"]]
    elif len(index) > 1:
        first, second = value.named.get("dim0", 0), value.named.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return value.inputs[0], tuple(index[order.index(axis)] for axis in range(len(index)))


def from_start(indexer: Indexer, at: Any, size: Size) -> Size:
    """A bound that may count from the end, as a position."""
    start = size_of(at or 0)
    if indexer.sizes.decide_at_most(0, start):
        return start
    return start + size if indexer.sizes.decide_at_most(-start, size) else 0


def _sliced(indexer: Indexer, value: Value, index: Index) -> Source:
    source, axis = value.inputs[0], value.named["dim"] % len(index)
    start = from_start(indexer, value.named["start"], source.shape[axis])
    return source, replaced(index, axis, index[axis] * size_of(value.named["step"]) + start)


def _selected(indexer: Indexer, value: Value, index: Index) -> Source:
    source, axis = value.inputs[0], value.named["dim"] % (len(index) + 1)
    at = from_start(indexer, value.named.get("index", value.part), source.shape[axis])
    return source, (*index[:axis], ZERO + at, *index[axis:])


def _split(_: Indexer, value: Value, index: Index) -> Source:
    axis, part = value.named["dim"] % len(index), value.part or 0
    lengths = value.named["split_sizes"][:part] if "split_sizes" in value.named else [value.named["split_size"]] * part
    return value.inputs[0], replaced(index, axis, index[axis] + sum(map(size_of, lengths)))


def _flipped(_: Indexer, value: Value, index: Index) -> Source:
    for axis in value.named["dims"] if index else ():
        index = replaced(index, axis % len(index), index[axis] * -1 + (value.shape[axis] - 1))
    return value.inputs[0], index


def _tiled(indexer: Indexer, value: Value, index: Index) -> Source | None:
    """`repeat`, or `cat` of one tensor with itself."""
    source = value.inputs[0]
    if len(value.inputs) > 1:
        return None
    extra = len(index) - len(source.shape)
    axes = zip(index[extra:], value.shape[extra:], source.shape, strict=True)
    return source, tuple(at if whole == size else indexer.divide(at, size)[1] for at, whole, size in axes)


def _stacked(_: Indexer, value: Value, index: Index) -> Source | None:
    return (value.inputs[0], replaced(index, value.named["dim"] % len(index))) if len(value.inputs) == 1 else None


def _unfolded(_: Indexer, value: Value, index: Index) -> Source:
    axis = value.named["dimension"] % (len(index) - 1)
    return value.inputs[0], replaced(index[:-1], axis, index[axis] * size_of(value.named["step"]) + index[-1])


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("expand", "clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "copy"), _broadcast),
    **dict.fromkeys(("permute", "transpose", "t"), _permuted),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split),
    "slice": _sliced,
    "select": _selected,
    "unbind": _selected,
    "flip": _flipped,
    "repeat": _tiled,
    "cat": _tiled,
    "stack": _stacked,
    "unfold": _unfolded,
}
