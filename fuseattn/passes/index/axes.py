"""The role of each loop variable: batch, head, group, query, key or feature."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..trace.sizes import Sizes, product
from ..trace.values import Size
from .maps import Variable
from .strided import View


@dataclass(frozen=True)
class Axes:
    """The variables of each of the kernel's axes, outermost first."""

    batch: Sequence[Variable]
    head: Sequence[Variable]
    group: Sequence[Variable]
    query: Sequence[Variable]
    key: Sequence[Variable]
    feature: Sequence[Variable]  # of the values and the result
    summed: Sequence[Variable]  # the features of the queries and keys, which the dot product sums over
    rest: Sequence[Variable] = ()  # of latent keys: the features that follow the values

    def size(self, name: str) -> Size:
        return product(variable.size for variable in getattr(self, name))

    @property
    def rows(self) -> tuple[Sequence[Variable], ...]:
        return self.batch, self.head, self.group, self.query

    def of_operand(self, which: int) -> tuple[Sequence[Variable], ...]:
        """The five axes of Q, K or V."""
        rows = (self.batch, self.head, (), self.key) if which else self.rows
        return *rows, (self.summed, self.rest or self.summed, self.feature)[which]


def split_batch(
    sizes: Sizes, variables: list[Variable], grouped: bool, views: Iterable[View]
) -> tuple[list[Variable], list[Variable]]:
    """Divides the variables that select keys into batch and head, so that merging each part copies the least."""
    if len(variables) == 1:
        return (variables, []) if grouped else ([], variables)
    views = list(views)

    def copied(cut: int) -> int:
        unmergeable = [
            view for view in views if not all(_merges(sizes, view, part) for part in (variables[:cut], variables[cut:]))
        ]
        return sum(sizes.count(variable.size for variable in view.variables) for view in unmergeable)

    cut = min(range(len(variables) - 1, -1, -1), key=copied, default=0)
    return variables[:cut], variables[cut:]


def _merges(sizes: Sizes, view: View, variables: list[Variable]) -> bool:
    strides = view.strides
    pairs = itertools.pairwise(variables)
    return all(sizes.equal(strides.get(outer, 0), strides.get(inner, 0) * inner.size) for outer, inner in pairs)
