"""Values as strided arrays over the loop variables: what slicing and reshaping alone can give the operator."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..trace.values import Size, Value
from .maps import Index, Indexer, Position, Variable, flattened, variables_in


@dataclass(frozen=True)
class Axis:
    """Positions `start + step * n` of an axis, where `n` counts through the variables."""

    variables: tuple[Variable, ...]
    start: Size
    step: Size


@dataclass(frozen=True)
class View:
    """A value as an array over loop variables."""

    value: Value
    axes: tuple[Axis, ...]

    @property
    def variables(self) -> list[Variable]:
        return [variable for axis in self.axes for variable in axis.variables]

    @property
    def strides(self) -> dict[Variable, Size]:
        found = {}
        for axis, stride in zip(self.axes, self.value.strides, strict=True):
            stride *= axis.step
            for variable in reversed(axis.variables):
                found[variable] = stride
                stride *= variable.size
        return found


def view_of(indexer: Indexer, value: Value, index: Index) -> View | None:
    """None unless slicing and reshaping can express the index."""
    axes = []
    for position in index:
        if (found := indexer.as_range(position)) is None:
            return None
        variables, step = found
        axes.append(Axis(tuple(variables), position.offset, step))
    view = View(value, tuple(axes))
    return view if len(view.variables) == len(variables_in(index)) else None


def split_variables(indexer: Indexer, variables: Iterable[Variable]) -> list[Variable]:
    return [part for variable in variables for part in indexer.variables(variable.path, variable.size)]


def index_of(indexer: Indexer, view: View) -> Index:
    return tuple(
        flattened(split_variables(indexer, axis.variables)) * axis.step + Position(offset=axis.start)
        for axis in view.axes
    )
