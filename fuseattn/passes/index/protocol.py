"""What the rules for single operators may ask of the `ExprBuilder` that calls them."""

from __future__ import annotations

from typing import Any, Protocol

from ...ir.expr import Expr
from ..trace.values import Size, Value
from .maps import Index, Indexer, Position


class Builder(Protocol):
    indexer: Indexer
    key: Position  # counts through the keys
    is_part: bool  # whether its keys are a part of a softmax's, to be normalised alone
    softmax_index: Index  # where the scores were read for their normalisation

    def build(self, value: Value, index: Index) -> Expr:
        """The element of a value."""

    def loaded(self, value: Value, index: Index) -> Expr:
        """The same element as a load, without following its producers."""

    def argument(self, argument: Any, index: Index) -> Expr:
        """An operator's argument, a tensor or a number, broadcast to the index of the result."""

    def number(self, argument: Any, example: Value) -> Expr:
        """A scalar argument, in the example's type."""

    def looked_up(self, indices: Value, index: Index, size: Size, wraps: bool = False) -> Position:
        """The position that a tensor of indices gives along an axis of that size."""
