"""Adds up the memory that a graph's sites keep for the backward pass."""

from __future__ import annotations

from collections.abc import Hashable

from .sizes import Sizes
from .trace import Memory, Value, size_of


class Ledger:
    """A tensor that is kept again, such as a mask that layers share, costs nothing more."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._kept: dict[Memory, dict[Hashable, int]] = {}

    def keep(self, value: Value, count: int, part: Hashable = ()) -> int:
        """What it adds to keep so many bytes of a value. `part` tells its slices apart."""
        parts = self._kept.setdefault(value.memory, {})
        whole = self._sizes.example(size_of(value.fake.untyped_storage().nbytes()))
        before = min(whole, sum(parts.values()))
        parts[value.offset, count, part] = count
        return min(whole, sum(parts.values())) - before
