"""Gives each loop variable its role, and rewrites expressions over the kernel's own axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..ir.build import apply, rewrite
from ..ir.expr import AXES, INDEX_LIMIT, SCORE, Expr, const, index, load, scalar
from .index import Position, Variable, flattened
from .operands import View
from .refusal import Refusal
from .sizes import Sizes, product
from .trace import Size, Value


@dataclass(frozen=True)
class Axes:
    """The variables of each of the kernel's axes, outermost first."""

    batch: Sequence[Variable]
    head: Sequence[Variable]
    group: Sequence[Variable]
    query: Sequence[Variable]
    key: Sequence[Variable]
    feature: Sequence[Variable]  # of the values and the result
    summed: Sequence[Variable]  # the features of the queries and keys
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
        stuck = [
            view for view in views if not all(_merges(sizes, view, part) for part in (variables[:cut], variables[cut:]))
        ]
        return sum(sizes.count(variable.size for variable in view.variables) for view in stuck)

    cut = min(range(len(variables) - 1, -1, -1), key=copied, default=0)
    return variables[:cut], variables[cut:]


def _merges(sizes: Sizes, view: View, variables: list[Variable]) -> bool:
    strides = view.strides
    pairs = itertools.pairwise(variables)
    return all(sizes.equal(strides.get(outer, 0), strides.get(inner, 0) * inner.size) for outer, inner in pairs)


@dataclass
class Slots:
    """The tensors and symbolic integers that a spec refers to by number."""

    tensors: list[Value] = field(default_factory=list)
    scalars: list[Size] = field(default_factory=list)

    def tensor(self, value: Value) -> int:
        return _slot(self.tensors, value)

    def scalar(self, size: Size) -> int:
        return _slot(self.scalars, size)


def _slot(items: list, item: object) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


class Lowering:
    """Turns a lifted expression into one over the kernel's axes, whose tensors and symbols are slots."""

    def __init__(self, sizes: Sizes, axes: Axes, slots: Slots | None = None) -> None:
        self._sizes, self._axes = sizes, axes
        self.slots = slots or Slots()

    def __call__(self, root: Expr) -> Expr:
        return rewrite(root, self._leaf)

    def _leaf(self, expr: Expr) -> Expr | None:
        if expr.op == "product":
            return SCORE
        if expr.op == "position":
            return self._position(expr.value)
        if expr.op == "load":
            return load(self.slots.tensor(expr.value), expr.dtype, map(self, expr.args))
        return None

    def _number(self, size: Size) -> Expr:
        if isinstance(size, int):
            return const(size)
        if not self._sizes.is_small(size, INDEX_LIMIT):
            raise Refusal(f"a symbolic integer is beyond {INDEX_LIMIT}", "mark it static")
        return scalar(self.slots.scalar(size), positive=self._sizes.at_most(1, size))

    def _position(self, position: Position) -> Expr:
        total = self._number(position.offset)
        for name in AXES:
            variables = getattr(self._axes, name)
            used = Position({variable: position.terms.get(variable, 0) for variable in variables})
            if not used.terms:
                continue
            size = self._axes.size(name)
            remaining = index(name, size if isinstance(size, int) else INDEX_LIMIT)
            # Peel off inner variables until those that are left appear just as they do in the axis itself.
            for count in range(len(variables), 0, -1):
                inner = variables[count - 1]
                factor = used.terms.get(inner, 0)
                if used == flattened(variables[:count]) * factor:
                    total = apply("add", total, apply("mul", remaining, self._number(factor)))
                    break
                length = self._number(inner.size)
                total = apply("add", total, apply("mul", apply("remainder", remaining, length), self._number(factor)))
                remaining = apply("floor_divide", remaining, length)
                used += Position({inner: -factor})
        return total
