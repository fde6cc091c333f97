"""Expression nodes, their leaves and their traversal.

Nodes are interned, so equal expressions are the same object. `build.py` makes the inner nodes.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from .dtypes import DType, Interval, Number
from .table import OPS

AXES = ("batch", "head", "group", "query", "key", "feature")
INDEX_LIMIT = 2**30  # sizes stay below this, so that a sum of two indices fits 32 bits


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    reads: frozenset[str]  # the kinds of leaf below this node, and "load"
    bounds: Interval  # of every value but NaN

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def __repr__(self) -> str:
        if self.is_const:
            return repr(self.value)
        name = f"tensor{self.value}" if self.op == "load" else self.op
        return f"{name}({', '.join(map(repr, self.args))})" if self.args else name


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def node(
    op: str,
    dtype: DType,
    args: Iterable[Expr] = (),
    value: Hashable = None,
    *,
    reads: Iterable[str] | None = None,
    bounds: Interval | None = None,
) -> Expr:
    """The node exactly as described, with no simplification."""
    args = tuple(args)
    key = (op, dtype, args, repr(value) if isinstance(value, float) else value)  # NaN differs from itself
    with _lock:
        if (found := _interned.get(key)) is None:
            if reads is None:
                reads = frozenset().union(*(arg.reads for arg in args))
            if bounds is None:
                bounds = OPS[op].interval(dtype, [arg.bounds for arg in args]) if op in OPS else dtype.limits
            found = _interned[key] = Expr(op, dtype, args, value, frozenset(reads), bounds)
    return found


def const(number: Number, dtype: DType | None = None) -> Expr:
    """A constant, rounded to `dtype` and then held in the widest type of its kind."""
    if dtype is None:
        dtype = DType.BOOL if isinstance(number, bool) else DType.INT64 if isinstance(number, int) else DType.FLOAT32
    number = dtype.convert(number)
    held = DType.FLOAT32 if dtype.is_float else DType.INT64 if dtype.is_int else dtype
    return node("const", held, value=number, bounds=(number, number) if number == number else None)


def index(axis: str, extent: int = INDEX_LIMIT) -> Expr:
    """The position along one of `AXES`, which is below `extent`."""
    return node(axis, DType.INT64, value=extent, reads=[axis], bounds=(0, extent - 1))


def scalar(slot: int, positive: bool) -> Expr:
    """An integer that the operator is given at launch."""
    bounds = (1 if positive else 1 - INDEX_LIMIT, INDEX_LIMIT - 1)
    return node("scalar", DType.INT64, value=(slot, positive), reads=["scalar"], bounds=bounds)


def load(source: Hashable, dtype: DType, indices: Iterable[Expr]) -> Expr:
    """An element of a captured tensor. In a spec, `source` is the tensor's slot."""
    indices = tuple(indices)
    return node("load", dtype, indices, source, reads={"load"}.union(*(at.reads for at in indices)))


def variable(name: str, dtype: DType = DType.FLOAT32, bounds: Interval | None = None) -> Expr:
    """A value that the kernel supplies by name."""
    return node(name, dtype, reads=[name], bounds=bounds)


TRUE, FALSE = const(True), const(False)
SCORE = variable("score")  # the dot product of a query and a key
ROW_MAX = variable("row_max")  # the largest modified score of the row
ROW_SUM = variable("row_sum")  # the sum of exp(modified score - row_max); zero where all scores are -inf
WEIGHTED = variable("weighted")  # the same sum, each term times its value


def walk(*roots: Expr, closed: Container[Expr] = ()) -> list[Expr]:
    """Every node below the roots once, arguments first. It does not look inside `closed` nodes."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            seen[expr] = None
        elif expr not in seen:
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args) if expr not in closed)
    return list(seen)


def find(root: Expr, wanted: Callable[[Expr], bool]) -> list[Expr]:
    return [expr for expr in walk(root) if wanted(expr)]
