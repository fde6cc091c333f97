"""Rewrites the matcher's expressions over the kernel's own axes, with numbered slots for tensors and symbols."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...ir.build import apply, rewrite
from ...ir.expr import AXES, INDEX_LIMIT, SCORE, Expr, const, index, load, scalar
from ...ir.primitives import MatchOp, Stage
from ...ir.verify import verify
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes
from ..trace.values import Size, Value
from .axes import Axes
from .maps import Position, flattened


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
    """From `Stage.MATCH` to `Stage.SPEC`."""

    def __init__(self, sizes: Sizes, axes: Axes, slots: Slots | None = None) -> None:
        self._sizes, self._axes = sizes, axes
        self.slots = slots or Slots()
        self._lowered: dict[Expr, Expr] = {}

    def __call__(self, root: Expr) -> Expr:
        verify(Stage.MATCH, root)
        lowered = self._lower(root)
        verify(Stage.SPEC, lowered)
        return lowered

    def _lower(self, root: Expr) -> Expr:
        return rewrite(root, self._leaf, self._lowered)

    def _leaf(self, expr: Expr) -> Expr | None:
        if expr.op == MatchOp.PRODUCT:
            return SCORE
        if expr.op == MatchOp.POSITION:
            return self._position(expr.value_as(Position))
        if expr.op == "load":
            return load(self.slots.tensor(expr.value_as(Value)), expr.dtype, map(self._lower, expr.args))
        return None

    def _number(self, size: Size) -> Expr:
        if isinstance(size, int):
            return const(size)
        if not self._sizes.assume_small(size, INDEX_LIMIT):
            raise Refusal(f"a symbolic integer is {INDEX_LIMIT} or more", "mark it static")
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
            # Recover inner variables by % and //, until the position holds the others as a multiple of what remains.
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
