"""Builds expressions for the elementwise work beside an attention: its prologue and its epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ...ir.build import apply
from ...ir.dtypes import BYTE_DTYPES, DType
from ...ir.expr import Expr, load, walk
from ..index import pointwise, views
from ..index.builder import ExprBuilder
from ..index.gathers import GATHERS
from ..index.maps import ZERO, Index, Indexer, Variable, until_settled, variables_in
from ..index.pointwise import Unsupported
from ..index.strided import View, index_of
from ..trace.values import Step, Value

_MAX_OWNED = 48
_INDEX_TYPES = (torch.int32, torch.int64)
_JOINS = ("cat", "stack", "constant_pad_nd")
_REINTERPRET = torch.ops.aten.view.dtype


def owned_by(
    readers: Iterable[Value], first: Iterable[Value], needed: Collection[Value] = (), gathers: bool = False
) -> set[Value]:
    """The elementwise producers, from `first` back, that nothing else needs once the `readers` are gone."""
    gone, owned = set(readers), set[Value]()

    def is_gone(user: Value) -> bool:
        """Also true of a view that only the readers use, as when latent values are also keys."""
        passes_on = gathers and views.moves_data(user) and not user.escapes and user not in needed
        return user in gone or (passes_on and all(map(is_gone, user.live_users())))

    pending = [(-value.position, value) for value in set(first)]
    heapq.heapify(pending)
    while pending and len(owned) < _MAX_OWNED:
        _, value = heapq.heappop(pending)
        unneeded = not value.escapes and value not in needed and all(map(is_gone, value.live_users()))
        if unneeded and value not in gone and _is_elementwise(value, gathers):
            gone.add(value)
            owned.add(value)
            for source in set(value.inputs) - {waiting for _, waiting in pending}:
                heapq.heappush(pending, (-source.position, source))
    return owned


def _is_elementwise(value: Value, gathers: bool = False) -> bool:
    known = views.moves_data(value) or pointwise.is_pointwise(value) or value.name in _JOINS
    known |= gathers and (value.name in (*GATHERS, "index_put") or value.op is _REINTERPRET)
    if value in value.memory.writes:  # what it overwrote cannot be loaded, so that must be followed too
        first = value.memory.values[0]
        known &= gathers and first not in first.memory.writes and _is_elementwise(first, gathers)
    return known and value.op is not None and not value.replaced


class ElementwiseBuilder(ExprBuilder):
    """Inlines the `owned` values that vary with all the `rows`. It loads the rest, looking through views and casts."""

    def __init__(self, indexer: Indexer, owned: Collection[Value], rows: Iterable[Variable]) -> None:
        super().__init__(indexer)
        self._owned, self._every_row = owned, set(rows)
        self.absorbed: set[Value] = set()

    def _build(self, value: Value, index: Index) -> Expr:
        if value.dtype in _INDEX_TYPES and value.name in ("arange", "expand", "repeat"):
            return super()._build(value, index)
        owned = value in self._owned and self._every_row.issubset(variables_in(index))
        widens = value.name == "_to_copy" and value.dtype.itemsize > value.inputs[0].dtype.itemsize
        if (owned and not self._is_read_too_often(value)) or (_is_elementwise(value) and (widens or value.is_view)):
            try:
                expr = self._follow(value, index)
            except Unsupported:
                pass
            else:
                self.absorbed.update([value] * owned)
                return expr
        return self.loaded(value, index)

    def _follow(self, value: Value, index: Index) -> Expr:
        if value.op is _REINTERPRET and not views.moves_data(value):
            return self._reinterpreted(value, index)
        return super()._follow(value, index)

    def _reinterpreted(self, value: Value, index: Index) -> Expr:
        """`pool[table].view(dtype)` is read as `pool.view(dtype)[table]`, if an element's bytes lie together there."""
        (source,) = value.inputs
        count = value.dtype.itemsize // source.dtype.itemsize
        if not count or not index:
            raise Unsupported
        parts = [self.build(source, (*index[:-1], index[-1] * count + n)) for n in range(count)]
        if any(part.op != "load" or not part.args for part in parts):
            raise Unsupported
        stored, (*outer, last) = parts[0].value_as(Value), parts[0].args
        start = self.indexer.position(last)
        at, misalignment = self.indexer.divide(start, count) if count > 1 else (start, ZERO)
        adjacent = all(
            (part.value, [*part.args[:-1]], self.indexer.position(part.args[-1])) == (stored, outer, start + n)
            for n, part in enumerate(parts)
        )
        if stored is source or stored.dtype != source.dtype or misalignment != ZERO or not adjacent:
            raise Unsupported
        return self.loaded(_add_dtype_view(stored, value.dtype), (*map(self.indexer.position, outer), at))

    def loaded(self, value: Value, index: Index) -> Expr:
        if value.dtype in BYTE_DTYPES:
            return load(value, BYTE_DTYPES[value.dtype], map(self._coordinate, index, value.shape))
        return super().loaded(value, index)

    def argument(self, argument: Any, index: Index) -> Expr:
        if isinstance(argument, (torch.SymFloat, torch.SymBool)):
            raise Unsupported  # as a constant, it would cost a compilation for each of its values
        return super().argument(argument, index)


def _add_dtype_view(stored: Value, dtype: torch.dtype) -> Value:
    """Adds a view that the program does not take. No FX node holds it, so the rewrite emits one."""
    for user in stored.users:
        if user.op is _REINTERPRET and user.dtype == dtype and user.step is stored.step:
            return user
    try:
        fake = stored.fake.view(dtype)
    except RuntimeError:  # its rows are not aligned for that type
        raise Unsupported from None
    return Value("view", _REINTERPRET, (stored, dtype), {}, None, fake, stored.memory, stored.step, stored.position)


def unrounded(root: Expr) -> Expr:
    """Arithmetic stays in float32 until the program casts it, as it would in one of Inductor's kernels.

    What feeds a comparison or a rounding to an integer keeps eager's rounding, since there the last bit matters.
    """
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = tuple(done[arg] for arg in expr.args)
        if not args or not expr.dtype.is_float or expr.op in ("load", "floor", "ceil", "round"):
            done[expr] = expr
        else:
            widens = expr.dtype.is_half and expr.op != "cast"
            done[expr] = apply(expr.op, *args, dtype=DType.FLOAT32 if widens else expr.dtype)
    return done[root]


def can_be_read_at(values: Iterable[Value], end: Step, example: Value) -> bool:
    """Whether these are on the example's device and still unchanged at step `end`, so the kernel needs no copy."""
    return all(
        value.fake.device == example.fake.device
        and not any(value.step.number < step.number <= end.number for step in value.memory.changes)
        for value in values
    )


def hold_the_same(indexer: Indexer, left: View, right: View) -> bool:
    """Whether two views are equal element by element, as when a cache is read once as keys and again as values."""
    if left == right:
        return True
    followed = [value for value in (left.value, right.value) if _is_elementwise(value, gathers=True)]
    for value in followed:  # the loop appends to it
        if len(followed) < _MAX_OWNED:
            followed += [x for x in value.inputs if x not in followed and _is_elementwise(x, gathers=True)]
    indexer = indexer.copy()

    def build_alike() -> bool:
        builder = ElementwiseBuilder(indexer, followed, ())
        first, second = (builder.build(view.value, index_of(indexer, view)) for view in (left, right))
        return first is second

    try:
        return until_settled(build_alike)
    except Unsupported:
        return False
