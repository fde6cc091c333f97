"""Follows a value's producers back, at a given index, into one expression.

Whatever cannot be followed, or is not worth following, becomes a load of that value.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..ir.build import all_of, apply, cast, where
from ..ir.derivatives import frozen, frozen_outside
from ..ir.dtypes import DType
from ..ir.expr import FALSE, TRUE, Expr, const, load, node, walk
from ..ir.table import OPS
from . import dropout, normalisers, pointwise, refusal, views
from .constants import uniform_number
from .index import ZERO, Index, Indexer, Position, Variable, variables_in
from .pointwise import Unsupported, converted, dtype_of
from .torch_private import guard_scalar, has_hint
from .trace import BOUNDARY, Size, Value, size_of
from .views import broadcast, replaced

_MAX_DEPTH = 80  # of the producers followed for a mask or bias, which keeps the recursion inside Python's limit
_MAX_VECTOR_DEPTH = 24  # keeps the analysis linear: a vector's producers may reach back through every layer
_MAX_VECTOR_NODES = 12
_MAX_PATCHWORK_NODES = 40  # a mask that is filled block by block is loaded instead


@dataclass(frozen=True)
class RangeCheck:
    """A tensor of indices that eager would refuse unless they lie in `[low, size)`."""

    indices: Value
    low: Size
    size: Size
    of_operand: bool = False


class Lifter:
    def __init__(
        self,
        indexer: Indexer,
        key: Position | None = None,
        rows: Collection[Variable] = (),
        products: Collection[Value] = (),
        interior: Iterable[Value] = (),
        trains: bool = False,
        crosses: bool = False,
        decodes: bool = False,
    ) -> None:
        """`products` are the matmuls that give dot products, and `interior` holds the values computed from them.

        A lifter that `crosses` follows the other values into and out of subgraphs. One that `decodes` has a
        single query, so that its mask is a vector.
        """
        self.indexer, self.key = indexer, key or ZERO
        self._rows, self._products, self.interior = set(rows), products, {*products, *interior}
        self._trains, self._crosses, self._decodes = trains, crosses, decodes
        self.lifted: dict[tuple[Value, Index], Expr] = {}
        self.checks: list[RangeCheck] = []
        self.softmax_index: Index = ()  # where the scores were read for their normalisation
        self._depth = self._vector_depth = self._windows = 0

    def lift(self, value: Value, index: Index) -> Expr:
        if (value, index) not in self.lifted:
            self._depth += 1
            try:
                self.lifted[value, index] = self._lift(value, index)
            finally:
                self._depth -= 1
        return self.lifted[value, index]

    def _lift(self, value: Value, index: Index) -> Expr:
        if value in self.interior:
            try:
                return self._with_gradients(value, self._follow(value, index))
            except Unsupported:
                raise refusal.unsupported(value) from None
        variables = variables_in(index)
        is_matrix = any(v.is_key for v in variables) and not self._rows.isdisjoint(variables)
        self._vector_depth += not is_matrix
        try:
            if self._depth <= _MAX_DEPTH and self._vector_depth <= _MAX_VECTOR_DEPTH and not value.replaced:
                expr = self._follow(value, index)
                if is_matrix or _cheaper_than_loading(expr, self._decodes):
                    return self._with_gradients(value, expr)
        except Unsupported:
            pass
        finally:
            self._vector_depth -= not is_matrix
        return self.loaded(value, index)

    def _with_gradients(self, value: Value, expr: Expr) -> Expr:
        if not self._trains:
            return expr
        if value.hides_gradients:
            raise Unsupported
        expr = frozen_outside(expr)
        return frozen(expr) if value.stops_gradients else expr

    def loaded(self, value: Value, index: Index) -> Expr:
        dtype = DType.FLOAT32 if value.dtype == torch.float64 else dtype_of(value.dtype)
        if (number := uniform_number(value)) is not None:
            return const(number, dtype)
        return load(value, dtype, map(self._coordinate, index, value.shape))

    def _coordinate(self, position: Position, size: Size) -> Expr:
        expr = self.indexer.expr(position)
        if self._windows and not self.indexer.within(position, 0, size):
            return _clamp(expr, self.indexer.expr(Position(offset=size)))
        return expr

    def _follow(self, value: Value, index: Index) -> Expr:
        if value in self._products:
            return node("product", DType.FLOAT32, value=(value, index), reads=["score", "key"])
        if source := views.source_of(self.indexer, value, index):
            return self.lift(*source)
        if value.name == BOUNDARY and self._crosses and value not in self.interior:
            return self.lift(value.inputs[0], index)
        if value.draws and value in self.interior:
            return dropout.lift(self, value, index)
        if value.name == "constant" and value.args:
            return self.number(value.args[0], value)
        if value.name == "partial write" and value.kwargs["window"]:
            return self._partly_written(value, index)
        if value.op is None:
            raise Unsupported
        if value in self.interior and normalisers.is_reduction(value):
            return normalisers.lift_reduction(self, value, index)
        if value.name == "embedding" and self._trains and value.named["padding_idx"] >= 0:
            table, at = _embedding(self, value, index)
            entry, is_padding = self.lift(table, at), apply("eq", self.indexer.expr(at[0]), value.named["padding_idx"])
            return where(is_padding, frozen(entry), entry)
        if value.name in GATHERS:
            return self.lift(*GATHERS[value.name](self, value, index))
        if value.name in _RULES:
            return _RULES[value.name](self, value, index)
        if pointwise.is_pointwise(value):
            return pointwise.translate(value, lambda argument: self.argument(argument, index))
        raise Unsupported

    def _partly_written(self, value: Value, index: Index) -> Expr:
        """`x[a:b] += y`. The part is followed beyond its edges, so that it reads the same scores as the whole."""
        (whole, part), inside, at = value.args, TRUE, index
        for cut in (cut for cut in value.kwargs["window"].cuts if cut.name != "alias"):
            if cut.named.get("step", 1) != 1:
                raise Unsupported
            axis, selects = cut.named["dim"] % len(at), cut.name == "select"
            start = views.from_start(
                self.indexer, cut.named["index" if selects else "start"], cut.inputs[0].shape[axis]
            )
            position, length = at[axis] + -start, 1 if selects else cut.shape[axis]
            if not self.indexer.within(position, 0, length):
                here, end = self.indexer.expr(position), self.indexer.expr(Position(offset=length))
                inside = all_of(inside, apply("le", 0, here), apply("lt", here, end))
            at = replaced(at, axis, *([] if selects else [position]))
        if inside is FALSE or 0 in part.shape:
            return self.lift(whole, index)
        self._windows += 1
        try:
            written = self.lift(part, at)
        finally:
            self._windows -= 1
        result = where(inside, written, self.lift(whole, index))
        if value not in self.interior and len(walk(result)) > _MAX_PATCHWORK_NODES:
            raise Unsupported
        return result

    def argument(self, argument: Any, index: Index) -> Expr:
        if isinstance(argument, Value):
            return self.lift(argument, broadcast(index, argument))
        if isinstance(argument, torch.SymInt):
            return self.indexer.expr(Position(offset=size_of(argument)))
        if isinstance(argument, (torch.SymFloat, torch.SymBool)):
            if not has_hint(argument):
                raise Unsupported
            argument = guard_scalar(argument)
        if not isinstance(argument, (bool, int, float)):
            raise Unsupported
        return const(argument)

    def number(self, argument: Any, like: Value) -> Expr:
        return converted(self.argument(argument, ()), torch.float32 if like.dtype == torch.float64 else like.dtype)

    def looked_up(self, indices: Value, index: Index, size: Size, wraps: bool = False) -> Position:
        """The position that a tensor of indices gives. One that may be out of range is clamped, and checked apart."""
        if dtype_of(indices.dtype) is DType.BOOL or indices.dtype == torch.uint8:
            raise Unsupported
        expr = self.lift(indices, index)
        position, sizes = self.indexer.position(expr), self.indexer.sizes
        check = RangeCheck(_before_broadcast(indices), -size if wraps else 0, size)
        if sizes.count(variable.size for variable in variables_in(index)) < sizes.count(indices.shape):
            self.checks.append(check)  # eager also reads the indices that the site does not
        limits = self.indexer.limits(position)
        if limits and sizes.at_most(0, limits[0]):
            regular = all(isinstance(atom, Variable) for atom in position.terms)
            if (sizes.assume_at_most if regular or isinstance(limits[1], int) else sizes.at_most)(limits[1], size - 1):
                return position
        length = self.indexer.expr(Position(offset=size))
        if wraps and expr.bounds[0] < 0:
            expr = where(apply("lt", expr, 0), apply("add", expr, length), expr)
        self.checks.append(check)
        return Position({_clamp(expr, length): 1})

    def piecewise(self, pieces: list[tuple[Size, Callable[[Position], Expr]]], at: Position) -> Expr:
        """Chooses by position among pieces of given lengths, laid end to end."""
        start: Size = 0
        reachable: list[tuple[Size, Size, Callable[[Position], Expr]]] = []
        limits = self.indexer.limits(at)
        for length, piece in pieces:
            at_most = self.indexer.sizes.at_most
            if length != 0 and not (limits and (at_most(limits[1], start - 1) or at_most(start + length, limits[0]))):
                reachable.append((start, length, piece))
            start += length
        if len(reachable) == 1:
            return reachable[0][2](at + -reachable[0][0])
        result = None
        for start, length, piece in reversed(reachable):
            inside, end = self.indexer.expr(at + -start), self.indexer.expr(Position(offset=length))
            expr = piece(self.indexer.position(_clamp(inside, end)))
            result = expr if result is None else where(apply("lt", inside, end), expr, result)
        if result is None:
            raise Unsupported
        return result


def _before_broadcast(indices: Value) -> Value:
    while indices.name in ("expand", "unsqueeze", "repeat") and 0 not in indices.shape:
        indices = indices.inputs[0]
    return indices


def _clamp(position: Expr, length: Expr) -> Expr:
    return apply("minimum", apply("maximum", position, 0), apply("sub", length, 1))


def _cheaper_than_loading(expr: Expr, decodes: bool) -> bool:
    """For a vector, which Inductor computes once and the kernel would compute once a tile."""
    nodes = [x for x in walk(expr) if x.args or x.op == "load"]
    loads = [x for x in nodes if x.op == "load"]
    if expr.op == "load":
        return len(loads) == 1
    if len(nodes) > _MAX_VECTOR_NODES or any(x.op in OPS and OPS[x.op].costly for x in nodes):
        return False
    keyed = [x for x in loads if "key" in x.reads]
    if decodes and len(keyed) == 1 and not keyed[0].dtype.is_float:
        return True  # each layer may convert the mask anew, and only a common source lets them share a schedule
    return not loads or ("key" in expr.reads and not keyed)


def _index(lifter: Lifter, value: Value, index: Index) -> views.Source:
    source, indices = value.named["self"], value.named["indices"]
    axes = [axis for axis, tensor in enumerate(indices) if tensor is not None]
    rank = len(index) - len(source.shape) + len(axes)
    first = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    chosen, rest = index[first : first + rank], iter((*index[:first], *index[first + rank :]))
    return source, tuple(
        lifter.looked_up(indices[axis], broadcast(chosen, indices[axis]), size, wraps=True)
        if axis in axes
        else next(rest)
        for axis, size in enumerate(source.shape)
    )


def _along_axis(lifter: Lifter, value: Value, index: Index) -> views.Source:
    source, indices = value.named["self"], value.named["index"]
    if not index:
        raise Unsupported
    axis = value.named["dim"] % len(index)
    at = index if value.name == "gather" else broadcast(index[axis : axis + 1], indices)
    return source, replaced(index, axis, lifter.looked_up(indices, at, source.shape[axis]))


def _embedding(lifter: Lifter, value: Value, index: Index) -> views.Source:
    table = value.named["weight"]
    return table, (lifter.looked_up(value.named["indices"], index[:-1], table.shape[0]), index[-1])


def _rolled(lifter: Lifter, value: Value, index: Index) -> views.Source:
    if not value.named["dims"]:
        raise Unsupported
    for shift, axis in zip(value.named["shifts"], value.named["dims"], strict=True):
        index = replaced(
            index, axis % len(index), lifter.indexer.divide(index[axis] + -size_of(shift), value.shape[axis])[1]
        )
    return value.inputs[0], index


GATHERS: dict[str, Callable[[Lifter, Value, Index], views.Source]] = {
    "index": _index,
    "_unsafe_index": _index,
    "index_select": _along_axis,
    "gather": _along_axis,
    "embedding": _embedding,
    "roll": _rolled,
}


def _arange(lifter: Lifter, value: Value, index: Index) -> Expr:
    start, step = (lifter.argument(value.named.get(name, default), ()) for name, default in (("start", 0), ("step", 1)))
    count = lifter.indexer.expr(index[0])
    if start.dtype.is_float or step.dtype.is_float:
        if not value.dtype.is_floating_point:
            raise Unsupported
        start, step, count = (cast(x, DType.FLOAT32) for x in (start, step, count))
    return converted(apply("add", apply("mul", count, step), start), value.dtype)


def _filled(number: int | str) -> Callable[[Lifter, Value, Index], Expr]:
    return lambda lifter, value, _: lifter.number(value.named[number] if isinstance(number, str) else number, value)


def _eye(lifter: Lifter, value: Value, index: Index) -> Expr:
    return converted(apply("eq", *map(lifter.indexer.expr, index)), value.dtype)


def _triangle(lifter: Lifter, value: Value, index: Index) -> Expr:
    column, edge = map(lifter.indexer.expr, (index[-1], index[-2] + size_of(value.named["diagonal"])))
    kept = apply("le", column, edge) if value.name == "tril" else apply("le", edge, column)
    return where(kept, lifter.lift(value.inputs[0], index), lifter.number(0, value))


def _joined(lifter: Lifter, value: Value, index: Index) -> Expr:
    axis, stacks = value.named["dim"] % len(index), value.name == "stack"

    def piece(source: Value) -> tuple[Size, Callable[[Position], Expr]]:
        def element(at: Position) -> Expr:
            return converted(lifter.lift(source, replaced(index, axis, *([] if stacks else [at]))), value.dtype)

        return 1 if stacks else 0 if source.shape == (0,) else source.shape[axis], element

    return lifter.piecewise([piece(source) for source in value.named["tensors"]], index[axis])


def _padded(lifter: Lifter, value: Value, index: Index, done: int = 0) -> Expr:
    source, widths = value.inputs[0], [size_of(width) for width in value.named["pad"]]
    if 2 * done == len(widths):
        return lifter.lift(source, index)
    axis, (before, after) = len(index) - 1 - done, widths[2 * done : 2 * done + 2]
    if not all(lifter.indexer.sizes.assume_at_most(0, width) for width in (before, after)):
        raise Unsupported
    fill = lifter.number(value.named["value"], value)
    inside = (source.shape[axis], lambda at: _padded(lifter, value, replaced(index, axis, at), done + 1))
    return lifter.piecewise([(before, lambda _: fill), inside, (after, lambda _: fill)], index[axis])


def _assigned(lifter: Lifter, value: Value, index: Index) -> Expr:
    """`x[mask] = number`."""
    masks = [(axis, mask) for axis, mask in enumerate(value.named["indices"]) if mask is not None]
    fill = value.named["values"]
    if len(masks) != 1 or masks[0][1].dtype != torch.bool or value.named["accumulate"] or set(fill.shape) - {1}:
        raise Unsupported
    ((axis, mask),) = masks
    chosen = all_of(lifter.lift(mask, index[axis : axis + len(mask.shape)]))
    number = converted(lifter.lift(fill, (ZERO,) * len(fill.shape)), value.dtype)
    return where(chosen, number, lifter.lift(value.named["self"], index))


def _fill(lifter: Lifter, value: Value, index: Index) -> Expr:
    return converted(lifter.argument(value.named["value"], index), value.dtype)


_RULES: dict[str, Callable[[Lifter, Value, Index], Expr]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _filled("fill_value")),
    **dict.fromkeys(("tril", "triu"), _triangle),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("index_put", "_index_put_impl"), _assigned),
    "scalar_tensor": _filled("s"),
    "fill": _fill,
    "arange": _arange,
    "eye": _eye,
    "constant_pad_nd": _padded,
}


def can_follow(value: Value) -> bool:
    has_rule = value.name in GATHERS or value.name in _RULES or value.name == "partial write"
    return has_rule or views.moves_data(value) or pointwise.is_pointwise(value)
