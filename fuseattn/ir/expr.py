"""Expression nodes, their leaves and their traversal.

Nodes are interned, so equal expressions are the same object. `build.py` makes the inner nodes.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from .dtypes import DType, Interval, Number
from .primitives import AXES as AXES
from .primitives import SOFTMAX_STATE, Payload, Scalar, Traced, primitive
from .table import OPS

_Payload = TypeVar("_Payload")

INDEX_LIMIT = 2**30  # sizes stay below this, so that a sum of two indices fits 32 bits
_LONGEST_REPEAT = 60  # in a repr, a longer part that is read twice gets a name


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    op: str  # a row of `table.OPS` or of `primitives.PRIMITIVES`
    dtype: DType
    args: tuple[Expr, ...]
    value: Payload  # of the type that the op declares; the properties below read it as that
    # The inputs that it depends on: the names of leaves such as "key" and "score", and "load" for any tensor. Before
    # lowering, "row" stands for every axis but the keys.
    reads: frozenset[str]
    has_reduction: bool  # whether it holds a reduction over the keys, which only the matcher's expressions can
    bounds: Interval  # of every value but NaN
    may_be_nan: bool

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def value_as(self, expected: type[_Payload]) -> _Payload:
        if not isinstance(self.value, expected):
            raise TypeError(f"{self.op} carries no {expected.__name__}")
        return self.value

    @property
    def number(self) -> Number:
        """Of a constant."""
        return self.value if isinstance(self.value, int) else self.value_as(float)

    @property
    def slot(self) -> int:
        """Of a spec's load or scalar: its place among the tensors or the integers that the operator is given."""
        return self.value.slot if isinstance(self.value, Scalar) else self.value_as(int)

    @property
    def extent(self) -> int:
        """Of an axis: its size, or `INDEX_LIMIT` if that is dynamic."""
        return self.value_as(int)

    def __repr__(self) -> str:
        order = walk(self)
        readers = Counter(arg for expr in order for arg in expr.args)
        texts: dict[Expr, str] = {}
        definitions: list[str] = []
        for expr in order:
            name = repr(expr.value) if expr.is_const else f"tensor{expr.value}" if expr.op == "load" else str(expr.op)
            texts[expr] = text = f"{name}({', '.join(texts[arg] for arg in expr.args)})" if expr.args else name
            if readers[expr] > 1 and len(text) > _LONGEST_REPEAT:
                texts[expr] = f"x{len(definitions)}"
                definitions.append(f"{texts[expr]} = {text}")
        return "; ".join([*definitions, texts[self]])


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def node(
    op: str,
    dtype: DType,
    args: Iterable[Expr] = (),
    value: Payload = None,
    *,
    reads: Iterable[str] = (),
    bounds: Interval | None = None,
) -> Expr:
    """The node exactly as described, with no simplification. `reads` is for the inputs that its payload holds."""
    args = tuple(args)
    key = (op, dtype, args, repr(value) if isinstance(value, float) else value)  # NaN differs from itself
    with _lock:
        if (found := _interned.get(key)) is None:
            found = _interned[key] = _new_node(op, dtype, args, value, frozenset(reads), bounds)
    return found


def _new_node(
    op: str, dtype: DType, args: tuple[Expr, ...], value: Payload, reads: frozenset[str], bounds: Interval | None
) -> Expr:
    reads = reads.union(*(arg.reads for arg in args))
    has_reduction = any(arg.has_reduction for arg in args)
    if row := primitive(op):
        reads = (reads | row.reads) - row.binds
        has_reduction |= row.reduces_keys
    if bounds is None:
        bounds = _bounds(op, dtype, args) if op in OPS else dtype.limits
    return Expr(op, dtype, args, value, reads, has_reduction, bounds, dtype.is_float and _may_be_nan(op, args, value))


def _bounds(op: str, dtype: DType, args: tuple[Expr, ...]) -> Interval:
    low, high = OPS[op].interval(dtype, [arg.bounds for arg in args])
    if dtype.is_float or not any(arg.may_be_nan for arg in args):
        return low, high
    return (False, high) if OPS[op].predicate else dtype.limits  # NaN fails comparisons, and may become any integer


def _may_be_nan(op: str, args: tuple[Expr, ...], value: Payload) -> bool:
    if op not in OPS:
        return op != "const" or value != value
    return any(arg.may_be_nan for arg in args) or OPS[op].makes_nan(*(arg.bounds for arg in args))


def const(number: Number, dtype: DType | None = None) -> Expr:
    """A constant, rounded to `dtype` and then held in the widest type of its kind."""
    if dtype is None:
        dtype = DType.BOOL if isinstance(number, bool) else DType.INT64 if isinstance(number, int) else DType.FLOAT32
    number = dtype.convert(number)
    held = DType.FLOAT32 if dtype.is_float else DType.INT64 if dtype.is_int else dtype
    return node("const", held, value=number, bounds=(number, number) if number == number else None)


def index(axis: str, extent: int = INDEX_LIMIT) -> Expr:
    """The position along one of `AXES`, which is below `extent`."""
    return node(axis, DType.INT64, value=extent, bounds=(0, extent - 1))


def scalar(slot: int, positive: bool) -> Expr:
    """An integer that the operator is given at launch."""
    bounds = (1 if positive else 1 - INDEX_LIMIT, INDEX_LIMIT - 1)
    return node("scalar", DType.INT64, value=Scalar(slot, positive), bounds=bounds)


def load(source: int | Traced, dtype: DType, indices: Iterable[Expr]) -> Expr:
    """An element of a captured tensor. In a spec, `source` is the tensor's slot."""
    return node("load", dtype, indices, source)


def variable(name: str, dtype: DType = DType.FLOAT32, bounds: Interval | None = None) -> Expr:
    """A value that the kernel supplies by name."""
    return node(name, dtype, bounds=bounds)


TRUE, FALSE = const(True), const(False)
SCORE = variable("score")  # the dot product of a query and a key
# The softmax's state after the last key: see `reduction.py`, where `WEIGHTED` is the accumulator.
ROW_MAX, ROW_SUM, WEIGHTED = map(variable, SOFTMAX_STATE)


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


def joined_by(op: str, root: Expr) -> list[Expr]:
    """The distinct operands of a nest of one operation, such as the terms of a sum."""
    others = {expr for expr in walk(root) if expr.op != op}
    return [expr for expr in walk(root, closed=others) if expr in others]


def operation_count(*roots: Expr) -> int:
    return sum(bool(expr.args) for expr in walk(*roots))


def find(root: Expr, wanted: Callable[[Expr], bool]) -> list[Expr]:
    return [expr for expr in walk(root) if wanted(expr)]
