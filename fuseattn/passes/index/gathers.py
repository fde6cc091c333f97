"""Operators that look elements up: from an index into the result to an index into the source, which may be loaded."""

from __future__ import annotations

from collections.abc import Callable

from ..trace.values import Value, size_of
from . import views
from .maps import Index
from .pointwise import Unsupported
from .protocol import Builder
from .views import broadcast, replaced


def _index(builder: Builder, value: Value, index: Index) -> views.Source:
    source, indices = value.named["self"], value.named["indices"]
    axes = [axis for axis, tensor in enumerate(indices) if tensor is not None]
    rank = len(index) - len(source.shape) + len(axes)
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    chosen, rest = index[first : first + rank], iter((*index[:first], *index[first + rank :]))
    return source, tuple(
        builder.looked_up(indices[axis], broadcast(chosen, indices[axis]), size, wraps=True)
        if axis in axes
        else next(rest)
        for axis, size in enumerate(source.shape)
    )


def _along_axis(builder: Builder, value: Value, index: Index) -> views.Source:
    source, indices = value.named["self"], value.named["index"]
    if not index:
        raise Unsupported
    axis = value.named["dim"] % len(index)
    at = index if value.name == "gather" else broadcast(index[axis : axis + 1], indices)
    return source, replaced(index, axis, builder.looked_up(indices, at, source.shape[axis]))


def embedding_source(builder: Builder, value: Value, index: Index) -> views.Source:
    table = value.named["weight"]
    return table, (builder.looked_up(value.named["indices"], index[:-1], table.shape[0]), index[-1])


def _rolled(builder: Builder, value: Value, index: Index) -> views.Source:
    if not value.named["dims"]:
        raise Unsupported
    for shift, axis in zip(value.named["shifts"], value.named["dims"], strict=True):
        index = replaced(
            index, axis % len(index), builder.indexer.divide(index[axis] + -size_of(shift), value.shape[axis])[1]
        )
    return value.inputs[0], index


GATHERS: dict[str, Callable[[Builder, Value, Index], views.Source]] = {
    "index": _index,
    "_unsafe_index": _index,
    "index_select": _along_axis,
    "gather": _along_axis,
    "embedding": embedding_source,
    "roll": _rolled,
}
