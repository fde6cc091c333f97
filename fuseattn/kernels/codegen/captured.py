"""The `captured` argument of generated functions. Needs no Triton.

It is a flat tuple: the numbers of queries, keys and features of V, then the spec's scalars, then each tensor followed
by its strides.
"""

from __future__ import annotations

from dataclasses import dataclass

SIZES = ("queries", "keys", "features")


@dataclass(frozen=True)
class Signature:
    """How many scalars a site is given, and the rank of each tensor."""

    scalars: int
    ranks: tuple[int, ...]

    def position(self, slot: int) -> int:
        return len(SIZES) + self.scalars + sum(1 + rank for rank in self.ranks[:slot])
