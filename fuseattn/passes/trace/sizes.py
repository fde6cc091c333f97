"""Reasoning about sizes, which are integers or sympy expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable

import sympy
import torch

from ...torch_private.dynamo import guards_are_checked
from ...torch_private.sizes import ShapeEnv, has_declared_ranges, is_statically_true, size_hint
from .refusal import Refusal
from .values import Size


def plain(size: Size) -> Size:
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom`, if that is an integer whatever the symbols are."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom if bottom and top % bottom == 0 else None
    ratio = sympy.expand(sympy.factor(top) / sympy.factor(bottom))
    return plain(ratio) if sympy.fraction(sympy.together(ratio))[1] == 1 else None


def _undecided() -> Refusal:
    return Refusal("its indexing depends on a dynamic size", "export that size as static, or narrow its range")


class Sizes:
    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._env = shape_env
        self._may_guard = guards_are_checked()

    def example(self, size: Size) -> int:
        """The size in the call that is being compiled."""
        if isinstance(size, int):
            return size
        assert self._env is not None
        hint = size_hint(self._env, size)
        if hint.free_symbols:
            raise Refusal("a size depends on the data", "pad to a fixed length and mask the padding")
        return int(hint)

    def as_number(self, size: Size) -> int | torch.SymInt:
        """As an operator on fake tensors takes it."""
        if isinstance(size, int):
            return size
        assert self._env is not None
        return self._env.create_symintnode(size, hint=self.example(size))

    def count(self, sizes: Iterable[Size]) -> int:
        return math.prod(map(self.example, sizes))

    def equal(self, left: Size, right: Size) -> bool:
        difference = plain(left - right)
        return difference == 0 if isinstance(difference, int) else self._proven(sympy.Eq(difference, 0))

    def at_most(self, left: Size, right: Size) -> bool:
        """Whether `left <= right` is certain."""
        room = plain(right - left)
        return room >= 0 if isinstance(room, int) else self._proven(sympy.Ge(room, 0))

    def assume_at_most(self, left: Size, right: Size) -> bool:
        """Whether `left <= right` holds for the example. If so, this adds a guard for it.

        An exported graph has no guards, so there it must be provable.
        """
        if self.at_most(left, right):
            return True
        if not self._may_guard or self.example(left) > self.example(right):
            return False
        assert self._env is not None
        return bool(self._env.evaluate_expr(sympy.Le(left, right)))

    def prefer_at_most(self, left: Size, right: Size) -> bool:
        """As `assume_at_most`, for a guard that is not worth the risk of narrowing a range that the user declared."""
        is_declared = self._env is not None and has_declared_ranges(self._env)
        return self.at_most(left, right) if is_declared else self.assume_at_most(left, right)

    def decide_at_most(self, left: Size, right: Size) -> bool:
        """As `assume_at_most`, but a negative answer is guarded too. Refuses the site if neither can be."""
        if self.assume_at_most(left, right):
            return True
        if self.assume_at_most(right + 1, left):
            return False
        raise _undecided()

    def assume_small(self, size: Size, limit: int) -> bool:
        """Guards that `abs(size) < limit`. An exported graph has no guards, so there the limit is just assumed."""
        if not self._may_guard:
            return abs(self.example(size)) < limit
        return self.assume_at_most(size, limit - 1) and self.assume_at_most(1 - limit, size)

    def specialise(self, size: Size) -> None:
        """Guards that every symbol of a size keeps its example value."""
        if not self._may_guard:
            raise _undecided()
        for symbol in () if isinstance(size, int) else sorted(size.free_symbols, key=str):
            assert self._env is not None
            self._env.evaluate_expr(sympy.Eq(symbol, self.example(symbol)))

    def _proven(self, condition: sympy.Basic) -> bool:
        if condition in (sympy.true, sympy.false):
            return bool(condition)
        assert self._env is not None
        return is_statically_true(self._env, condition)
