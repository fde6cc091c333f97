"""Index maps. A position along a tensor's axis is a sum of multiples of loop variables.

When a view cuts through a variable, the variable is split in two and the match starts over. Grouped heads are thus
no special case: the head splits into a part that the keys read and a part that they ignore.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import sympy

from ...ir.build import apply, linear
from ...ir.dtypes import DType
from ...ir.expr import INDEX_LIMIT, Expr, const, node, walk
from ...ir.primitives import MatchOp, Traced
from ...ir.recursion import recursive
from ..trace.refusal import irregular_layout
from ..trace.sizes import Sizes, plain, product, quotient
from ..trace.values import Size, Value

_Result = TypeVar("_Result")
_MAX_RESTARTS = 64


@dataclass(frozen=True)
class Variable:
    """A loop variable, which counts from zero up to `size`."""

    path: tuple[str | int, ...]  # the axis that it came from, then 0 for the outer and 1 for the inner part of a split
    size: Size

    @property
    def is_key(self) -> bool:
        return self.path[0] == "key"


Atom = Variable | Expr  # an expression stands for what is not linear in the variables


class Restart(Exception):
    """A variable was split or a symbol specialised, so earlier indices are stale. Only `until_settled` catches it."""


def until_settled(attempt: Callable[[], _Result]) -> _Result:
    """Repeats an attempt, which must make its indices anew each time, until it needs no further split."""
    for _ in range(_MAX_RESTARTS):
        with contextlib.suppress(Restart):
            return attempt()
    raise irregular_layout()


class Position(Traced):
    """`offset + sum(factor * atom)`: an index along one axis of a tensor."""

    def __init__(self, terms: Mapping[Atom, Size] | None = None, offset: Size = 0) -> None:
        self.terms = {atom: plain(factor) for atom, factor in (terms or {}).items() if plain(factor) != 0}
        self.offset = plain(offset)
        self._key = (frozenset(self.terms.items()), self.offset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Position) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: Position | Size) -> Position:
        other = other if isinstance(other, Position) else Position(offset=other)
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in (*self.terms, *other.terms)}
        return Position(terms, self.offset + other.offset)

    def __mul__(self, factor: Size) -> Position:
        return Position({atom: own * factor for atom, own in self.terms.items()}, self.offset * factor)

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}*{atom}" for atom, factor in self.terms.items()), str(self.offset)])

    @property
    def variables(self) -> list[Variable]:
        found = (variables_of(atom) if isinstance(atom, Expr) else [atom] for atom in self.terms)
        return list(dict.fromkeys(variable for some in found for variable in some))


Index = tuple[Position, ...]
ZERO = Position()


@dataclass(frozen=True)
class MatmulElement(Traced):
    """The payload of `MatchOp.PRODUCT`."""

    matmul: Value
    index: Index


def variables_of(expr: Expr) -> list[Variable]:
    return variables_in(leaf.value_as(Position) for leaf in walk(expr) if leaf.op == MatchOp.POSITION)


def variables_in(index: Iterable[Position]) -> list[Variable]:
    return list(dict.fromkeys(variable for position in index for variable in position.variables))


def flattened(variables: Sequence[Variable]) -> Position:
    """The position that counts through these variables, the last one fastest."""
    total = ZERO
    for variable in variables:
        total = total * variable.size + Position({variable: 1})
    return total


class Indexer:
    """The variables of one match, and arithmetic that knows their ranges."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._inner_sizes: dict[tuple[str | int, ...], Size] = {}

    def copy(self) -> Indexer:
        twin = Indexer(self.sizes)
        twin._inner_sizes = dict(self._inner_sizes)
        return twin

    def variables(self, path: tuple[str | int, ...], size: Size) -> list[Variable]:
        inner = self._inner_sizes.get(path)
        outer = inner is not None and quotient(size, inner)
        if not outer:
            return [] if size == 1 else [Variable(path, size)]
        return self.variables((*path, 0), outer) + self.variables((*path, 1), inner)

    def axis(self, name: str, size: Size) -> Position:
        return flattened(self.variables((name,), size))

    def limits(self, position: Position) -> tuple[Size, Size] | None:
        """The least and the greatest value. None if the sign of a factor is unknown."""
        low = high = position.offset
        for atom, factor in position.terms.items():
            least, most = (0, atom.size - 1) if isinstance(atom, Variable) else self._limits_of(atom)
            if self.sizes.at_most(0, factor):
                low, high = low + factor * least, high + factor * most
            elif self.sizes.at_most(factor, 0):
                low, high = low + factor * most, high + factor * least
            else:
                return None
        return plain(low), plain(high)

    def _limits_of(self, atom: Expr) -> tuple[Size, Size]:
        return int(atom.bounds[0]), int(atom.bounds[1])

    def within(self, position: Position, start: Size, stop: Size) -> bool:
        limits = self.limits(position)
        return limits is not None and self.sizes.at_most(start, limits[0]) and self.sizes.at_most(limits[1], stop - 1)

    def divide(self, position: Position, divisor: Size) -> tuple[Position, Position]:
        """Quotient and remainder, linear wherever splitting a variable can make them so."""
        position = self._rejoined(position)
        high = {atom: whole for atom, factor in position.terms.items() if (whole := quotient(factor, divisor))}
        if isinstance(position.offset, int) and isinstance(divisor, int):
            carried: Size = position.offset // divisor
        else:
            carried = sum(quotient(plain(term), divisor) or 0 for term in sympy.Add.make_args(position.offset))
        low = position + Position(high, carried) * -divisor
        if self.within(low, 0, divisor):
            return Position(high, carried), low
        for atom, factor in low.terms.items():  # rows that are one element short, as in a relative shift, make a skew
            is_short_row = isinstance(atom, Variable) and self.sizes.equal(factor + 1, divisor)
            if is_short_row and self.within(skewed := low + Position({atom: -divisor}), 0, divisor):
                return Position(high, carried) + Position({atom: 1}), skewed
        for atom, factor in low.terms.items():
            if isinstance(atom, Variable):
                self._split_if_cut(atom, factor, divisor)
        rest, by = self.expr(low), self.expr(Position(offset=divisor))
        whole_part, remainder = apply("floor_divide", rest, by), apply("remainder", rest, by)
        return Position(high, carried) + Position({whole_part: 1}), Position({remainder: 1})

    def _rejoined(self, position: Position) -> Position:
        """With `x // n * n + x % n` as `x`."""
        for atom, factor in position.terms.items():
            if isinstance(atom, Expr) and atom.op == "remainder" and not atom.args[1].reads:
                whole_part, (dividend, divisor) = apply("floor_divide", *atom.args), map(self.position, atom.args)
                pair = Position({whole_part: factor * divisor.offset, atom: factor})
                if not divisor.terms and position.terms.get(whole_part) == pair.terms.get(whole_part, 0):
                    return self._rejoined(position + pair * -1 + dividend * factor)
        return position

    def _split_if_cut(self, variable: Variable, factor: Size, divisor: Size) -> None:
        inner = quotient(divisor, factor)
        if inner is None or not self.sizes.example(variable.size) > self.sizes.example(inner) > 0:
            return
        if quotient(variable.size, inner) is not None:
            self._inner_sizes[variable.path] = inner
            raise Restart
        # A symbolic ratio such as heads // kv_heads: once it is specialised, the next attempt can split by it.
        symbolic = not isinstance(inner, int) and not variable.is_key
        if symbolic and self.sizes.example(variable.size) % self.sizes.example(inner) == 0:
            self.sizes.specialise(inner)
            raise Restart

    def reshape(self, index: Index, shape: Sequence[Size], source_shape: Sequence[Size]) -> Index:
        """The index of the same element before a reshape. Each run of axes with equal products is mapped alone."""
        result = [ZERO] * len(source_shape)
        ours = [(position, size) for position, size in zip(index, shape, strict=True) if size != 1]
        theirs = [axis for axis, size in enumerate(source_shape) if size != 1]
        while ours and theirs:
            taken, given = 1, 1
            while taken < len(ours) or given < len(theirs):
                mine, other = product(s for _, s in ours[:taken]), product(source_shape[a] for a in theirs[:given])
                if self.sizes.equal(mine, other):
                    break
                grow_ours = given == len(theirs) or (taken < len(ours) and self.sizes.example(mine - other) <= 0)
                taken, given = taken + grow_ours, given + (not grow_ours)
            flat = ZERO
            for position, size in ours[:taken]:
                flat = flat * size + position
            for axis in reversed(theirs[1:given]):
                flat, result[axis] = self.divide(flat, source_shape[axis])
            result[theirs[0]] = flat
            ours, theirs = ours[taken:], theirs[given:]
        return tuple(result)

    def expr(self, position: Position) -> Expr:
        """The position as an integer expression. Its linear part stays one leaf until the axes' roles are known."""
        total = self._leaf(
            Position({a: f for a, f in position.terms.items() if isinstance(a, Variable)}, position.offset)
        )
        for atom, factor in position.terms.items():
            if isinstance(atom, Expr):
                total = apply("add", total, apply("mul", atom, self._leaf(Position(offset=factor))))
        return total

    def _leaf(self, position: Position) -> Expr:
        if not position.terms and isinstance(position.offset, int):
            return const(position.offset)
        low, high = self.limits(position) or (None, None)
        reach = 4 * INDEX_LIMIT
        floor = next((n for n in (1, 0) if low is not None and self.sizes.at_most(n, low)), -reach)
        bounds = (low if isinstance(low, int) else floor, high if isinstance(high, int) else reach)
        reads = {"key" if variable.is_key else "row" for variable in position.variables}
        return node(MatchOp.POSITION, DType.INT64, value=position, reads=reads, bounds=bounds)

    @recursive
    def position(self, expr: Expr) -> Position:
        """The inverse of `expr`, for an integer expression that is used as an index."""
        terms, offset = linear(expr)
        total = Position(offset=offset)
        for atom, factor in terms.items():
            if atom.op == MatchOp.POSITION:
                total += atom.value_as(Position) * factor
            elif atom.op in ("floor_divide", "remainder") and not atom.args[1].reads and atom.args[1].bounds[0] > 0:
                top, bottom = map(self.position, atom.args)
                part = Position({atom: 1}) if bottom.terms else self.divide(top, bottom.offset)[atom.op == "remainder"]
                total += part * factor
            else:
                total += Position({atom: factor})
        return total

    def as_range(self, position: Position) -> tuple[list[Variable], Size] | None:
        """The variables, outermost first, and the step, if the position is `offset + step * flattened(variables)`."""
        variables = [atom for atom in position.terms if isinstance(atom, Variable)]
        variables.sort(key=lambda variable: -self.sizes.example(position.terms[variable]))
        step = position.terms[variables[-1]] if variables else 1
        exact = flattened(variables) * step + position.offset == position
        return (variables, step) if exact and self.sizes.example(step) > 0 else None


def clamped(position: Expr, length: Expr) -> Expr:
    return apply("minimum", apply("maximum", position, 0), apply("sub", length, 1))
