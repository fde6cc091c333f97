"""Which keys a tile of queries must visit, from the bounds of the mask's expression.

A mask over indices gives ranges in closed form. Any other is bounded key by key, for the schedule kernel.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..build import all_of, any_of, apply, key_side, linear, negate, rewrite, where
from ..dtypes import DType
from ..expr import FALSE, INDEX_LIMIT, TRUE, Expr, const, find, index, node, variable
from ..recursion import recursive
from .masks import Mask

FIRST_QUERY, LAST_QUERY = (variable(n, DType.INT64, (0, INDEX_LIMIT - 1)) for n in ("first_query", "last_query"))
QUERIES, KEYS = (variable(n, DType.INT64, (1, INDEX_LIMIT - 1)) for n in ("queries", "keys"))
MAX_SCHEDULED_QUERIES = 192  # in a tile of a schedule
_LEAST_BLOCK = 32
_ZERO = const(0)
_WRAPS = 2**40  # an integer this large may overflow int64 once it is multiplied by a divisor

Span = tuple[Expr, Expr]  # a half-open range of keys, or the least and greatest value of an expression


@dataclass(frozen=True)
class KeyRanges:
    """Expressions of the tile's first and last query. All four lie between zero and the number of keys."""

    visit: Span  # no key outside it has any weight
    full: Span  # no key inside it is masked
    tight: bool  # whether they are exact, so that scanning the mask would find nothing more to skip


@functools.lru_cache(maxsize=1024)
def key_ranges(mask: Mask) -> KeyRanges:
    solver = _Solver()
    visit, full = solver.solve(mask.keep)[0], solver.solve(mask.full)[1]
    if mask.anchor is not None:
        start, stop = solver.solve(mask.anchor)[1]
        anchored = any_of(apply("lt", start, stop), *map(_on_diagonal, (mask.anchor,) * 2, DIAGONALS))
        visit = where(anchored, visit[0], _ZERO), where(anchored, visit[1], KEYS)
    return KeyRanges(visit, full, solver.tight)


# `key - query` on a causal mask's diagonal, which is aligned at either the first key or the last.
DIAGONALS = (_ZERO, apply("sub", KEYS, QUERIES))


def _on_diagonal(condition: Expr, offset: Expr) -> Expr:
    """Whether the condition holds at `key = query + offset` for every query of the tile."""
    if find(condition, lambda expr: expr.op == "load" and "key" in expr.reads):
        return FALSE
    queries = find(condition, lambda expr: expr.op == "query") or [index("query")]
    at_diagonal = rewrite(condition, lambda expr: apply("add", queries[0], offset) if expr.op == "key" else None)
    exists = apply("le", 0, apply("add", FIRST_QUERY, offset)), apply("lt", apply("add", LAST_QUERY, offset), KEYS)
    return all_of(*exists, RowBounds(scan=False).of(at_diagonal)[0])


class RowBounds:
    """The least and greatest value of an integer or boolean expression over the queries of a tile."""

    def __init__(self, scan: bool) -> None:
        self.scan = scan  # whether an expression with no rule may be evaluated on every row
        self.tight = True
        self._known: dict[Expr, Span] = {}

    @recursive
    def of(self, expr: Expr) -> Span:
        if expr not in self._known:
            self._known[expr] = (expr, expr) if "query" not in expr.reads else self._by_rule(expr) or self._whole(expr)
        return self._known[expr]

    def _whole(self, expr: Expr) -> Span:
        if self.scan:
            low, high = (node(op, expr.dtype, (expr,), bounds=expr.bounds) for op in ("tile_min", "tile_max"))
            return low, high
        self.tight = False
        return const(expr.bounds[0]), const(expr.bounds[1])

    def _by_rule(self, expr: Expr) -> Span | None:
        if expr.op == "query":
            return FIRST_QUERY, LAST_QUERY
        if expr.op == "load" and self.scan:
            return _of_blocks(expr)
        if expr.op == "load" or any(arg.dtype.is_float for arg in expr.args):
            return None
        if expr.op in ("add", "sub") or (expr.op == "mul" and expr.args[1].is_const):
            return self._of_sum(expr)
        if expr.op in ("logical_and", "logical_or", "minimum", "maximum") or _divides_by_positive(expr):
            (left_low, left_high), (right_low, right_high) = map(self.of, expr.args)
            return apply(expr.op, left_low, right_low), apply(expr.op, left_high, right_high)
        if expr.op == "logical_not":
            low, high = self.of(expr.args[0])
            return negate(high), negate(low)
        if expr.op in ("le", "lt"):
            (left_low, left_high), (right_low, right_high) = map(self.of, expr.args)
            return apply(expr.op, left_high, right_low), apply(expr.op, left_low, right_high)
        if expr.op == "eq":
            return self.of(all_of(apply("le", *expr.args), apply("le", *reversed(expr.args))))
        if expr.op == "abs":
            low, high = self.of(expr.args[0])
            below, above = apply("mul", high, -1), apply("mul", low, -1)
            return apply("maximum", apply("maximum", low, below), 0), apply("maximum", high, above)
        return None

    def _of_sum(self, expr: Expr) -> Span | None:
        terms, offset = linear(expr)
        varying = [(atom, factor) for atom, factor in terms.items() if "query" in atom.reads]
        if not self.scan and any("load" in atom.reads or abs(n) * _reach(atom) >= _WRAPS for atom, n in varying):
            return None  # a sum of the limits of int64 would wrap
        low = high = const(offset)
        for atom, factor in terms.items():
            least, most = self.of(atom) if factor > 0 else reversed(self.of(atom))
            low, high = apply("add", low, apply("mul", least, factor)), apply("add", high, apply("mul", most, factor))
        return low, high


def _of_blocks(load: Expr) -> Span | None:
    """Of a table with one entry for each block of queries, from one query in each block that a tile can reach."""
    block = block_size(load, "query")
    if block is None or block < _LEAST_BLOCK or load.dtype.is_float:
        return None

    def at(offset: int) -> Expr:
        query = apply("minimum", apply("add", FIRST_QUERY, offset), LAST_QUERY)
        return rewrite(load, lambda expr: query if expr.op == "query" else None)

    entries = [*map(at, range(0, MAX_SCHEDULED_QUERIES - 1 + block, block))]
    joins = ("logical_and", "logical_or") if load.dtype is DType.BOOL else ("minimum", "maximum")
    low, high = (functools.reduce(functools.partial(apply, join), entries) for join in joins)
    return low, high


def block_size(expr: Expr, axis: str) -> int | None:
    """A positive `n`, if the expression reads the axis only as `axis // n`."""
    readers = find(expr, lambda part: any(arg.op == axis for arg in part.args))
    is_quotient = len(readers) == 1 and readers[0].op == "floor_divide" and readers[0].args[1].is_const
    return readers[0].args[1].value_as(int) if is_quotient and readers[0].args[1].number > 0 else None


def _divides_by_positive(expr: Expr) -> bool:
    return expr.op == "floor_divide" and "query" not in expr.args[1].reads and expr.args[1].bounds[0] > 0


class _Solver:
    """Solves a condition for the key: the span where it may hold for some query, and where it holds for all."""

    def __init__(self) -> None:
        self.rows = RowBounds(scan=False)
        self._solved = True

    @property
    def tight(self) -> bool:
        return self._solved and self.rows.tight

    @recursive
    def solve(self, condition: Expr) -> tuple[Span, Span]:
        if "key" not in condition.reads:
            always, ever = self.rows.of(condition)
            return (_ZERO, where(ever, KEYS, 0)), (_ZERO, where(always, KEYS, 0))
        if condition.op in ("logical_and", "logical_or"):
            (left_may, left_must), (right_may, right_must) = map(self.solve, condition.args)
            if condition.op == "logical_and":
                return _intersection(left_may, right_may), _intersection(left_must, right_must)
            if not (left_may[0] is right_may[0] is _ZERO or left_may[1] is right_may[1] is KEYS):
                self._solved = False  # there may be a gap between the two
            return _hull(left_may, right_may), _joined(left_must, right_must)
        if condition.op in ("le", "lt", "eq") and condition.args[0].dtype.is_int:
            left, right = condition.args
            if condition.op == "eq":
                return self.solve(all_of(apply("le", left, right), apply("le", right, left)))
            if spans := self._inequality(left, right, strict=condition.op == "lt"):
                return spans
        self._solved = False
        return (_ZERO, KEYS), (_ZERO, _ZERO)

    def _inequality(self, left: Expr, right: Expr, strict: bool) -> tuple[Span, Span] | None:
        # A loaded limit may be a sentinel such as `iinfo.max`. Clamping it to the other side's range changes no result.
        reach = max(_reach(side) for side in (left, right) if "key" in side.reads)
        if reach >= _WRAPS:
            return None
        left, right = (x if "key" in x.reads else _clamp(x, const(-reach), const(reach)) for x in (left, right))
        keyed, rest = key_side(left, right)
        if len(keyed) != 1:
            return None
        ((atom, factor),) = keyed.items()
        if find(rest, lambda expr: expr.op == "load" and "query" in expr.reads):
            return None
        limit = apply("floor_divide", apply("sub", rest, int(strict)), abs(factor))
        return self._at_most(atom, limit) if factor > 0 else self._at_least(atom, apply("mul", limit, -1))

    def _at_most(self, atom: Expr, limit: Expr) -> tuple[Span, Span] | None:
        if atom.op == "key":
            must, may = (_clamp(apply("add", end, 1), _ZERO, KEYS) for end in self.rows.of(limit))
            return (_ZERO, may), (_ZERO, must)
        if atom.op == "abs":
            return self.solve(all_of(*(apply("le", apply("mul", atom.args[0], sign), limit) for sign in (1, -1))))
        if _divides_by_positive(atom) and "key" not in atom.args[1].reads:
            return self.solve(apply("lt", atom.args[0], apply("mul", apply("add", limit, 1), atom.args[1])))
        return None

    def _at_least(self, atom: Expr, limit: Expr) -> tuple[Span, Span] | None:
        if atom.op == "key":
            may, must = (_clamp(end, _ZERO, KEYS) for end in self.rows.of(limit))
            return (may, KEYS), (must, KEYS)
        if _divides_by_positive(atom) and "key" not in atom.args[1].reads:
            return self.solve(apply("le", apply("mul", limit, atom.args[1]), atom.args[0]))
        return None


def _reach(expr: Expr) -> int:
    return int(max(map(abs, expr.bounds))) + 1


def _clamp(expr: Expr, low: Expr, high: Expr) -> Expr:
    return apply("minimum", apply("maximum", expr, low), high)


def _earlier(left: Expr, right: Expr) -> Expr:
    return right if left is KEYS else left if right is KEYS else apply("minimum", left, right)


def _later(left: Expr, right: Expr) -> Expr:
    return KEYS if KEYS in (left, right) else apply("maximum", left, right)


def _intersection(left: Span, right: Span) -> Span:
    return _later(left[0], right[0]), _earlier(left[1], right[1])


def _hull(left: Span, right: Span) -> Span:
    return _earlier(left[0], right[0]), _later(left[1], right[1])


def _joined(left: Span, right: Span) -> Span:
    """A span inside the union: all of it where the two touch, else the first."""
    touch = TRUE if left[0] is right[0] else apply("le", *_intersection(left, right))
    start, stop = _hull(left, right)
    return where(touch, start, left[0]), where(touch, stop, left[1])
