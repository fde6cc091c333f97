"""Adds up the memory that a graph's sites keep for the backward pass."""

from __future__ import annotations

from collections.abc import Hashable

from ..trace.sizes import Sizes
from ..trace.values import Memory, Value, size_of


class SavedTensorBytes:
    """A tensor that is saved again, such as a mask that layers share, costs nothing more."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._saved: dict[Memory, dict[Hashable, int]] = {}

    def keep(self, value: Value, count: int, part: Hashable = ()) -> int:
        """The further bytes that saving `count` bytes of a value takes. `part` tells its slices apart."""
        parts = self._saved.setdefault(value.memory, {})
        whole = self._sizes.example(size_of(value.fake.untyped_storage().nbytes()))
        before = min(whole, sum(parts.values()))
        parts[value.offset, count, part] = count
        return min(whole, sum(parts.values())) - before
