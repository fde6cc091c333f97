"""Follows a value's producers back, at a given index, into one expression.

Whatever cannot be followed, or is not worth following, becomes a load of that value.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...ir.build import all_of, apply, where
from ...ir.derivatives import stop_gradient, stop_gradient_at_root
from ...ir.dtypes import DType
from ...ir.expr import FALSE, TRUE, Expr, const, load, node, operation_count, walk
from ...ir.primitives import MatchOp
from ...ir.recursion import recursive
from ...ir.spec import MAX_NODES
from ...ir.table import OPS
from ...torch_private.sizes import guard_scalar, has_hint
from ..trace import refusal
from ..trace.constants import uniform_number
from ..trace.values import BOUNDARY, Size, Value, size_of
from . import dropout, pointwise, reductions, views
from .gathers import GATHERS, embedding_source
from .maps import ZERO, Index, Indexer, MatmulElement, Position, Variable, clamped, variables_in
from .pointwise import Unsupported, converted, dtype_of
from .rules import RULES
from .views import broadcast, replaced

_MAX_DEPTH = 80  # of the producers followed for a mask or bias
_MAX_VECTOR_DEPTH = 24  # keeps the analysis linear: a vector's producers may reach back through every layer
_MAX_VECTOR_NODES = 12
_MAX_PATCHWORK_NODES = 40  # a mask that is filled block by block is loaded instead
_MAX_BUILT_NODES = 2 * MAX_NODES  # an expression may still shrink in lowering
_MAX_INDICES = 64  # distinct indices for one value: each step of `x = x + x.roll(n)` doubles their number


@dataclass(frozen=True)
class RangeCheck:
    """A tensor of indices that eager would refuse unless they lie in `[low, size)`."""

    indices: Value
    low: Size
    size: Size
    of_operand: bool = False  # whether they select keys or values, and not a mask or bias


class _Path(NamedTuple):
    """What lies between the weights and the value that is being built."""

    depth: int = 0
    vectors: int = 0  # values that do not span both queries and keys
    windows: int = 0  # writes to a slice. Below one, an index may fall outside its tensor, so loads are clamped


class ExprBuilder:
    """Gives expressions of `Stage.INDEX`.

    A rule raises `Unsupported` for an operator that has no expression. Between the matmuls that becomes a `Refusal`.
    Anywhere else the value is loaded instead.
    """

    def __init__(
        self,
        indexer: Indexer,
        key: Position | None = None,
        rows: Collection[Variable] = (),
        products: Collection[Value] = (),
        interior: Iterable[Value] = (),
        trains: bool = False,
        crosses_subgraphs: bool = False,
        decodes: bool = False,
    ) -> None:
        """`products` are the matmuls that give dot products, and `interior` holds the values computed from them.

        `rows` are the variables that the weights read and the values do not. With `crosses_subgraphs`, masks and biases
        are followed into and out of subgraphs. A site that `decodes` has a single query, so its mask is a vector.
        """
        self.indexer, self.key = indexer, key or ZERO
        self._rows, self._products, self.interior = set(rows), products, {*products, *interior}
        self.trains, self._crosses_subgraphs, self._decodes = trains, crosses_subgraphs, decodes
        self.built: dict[tuple[Value, Index], Expr] = {}
        self.checks: list[RangeCheck] = []
        self.is_part = False
        self.softmax_index: Index = ()  # where the scores were read for their normalisation
        self._path = _Path()
        self._uniform_number = functools.cache(uniform_number)
        self._range_sizes: dict[Value, int] = {}  # for a vector made from an `arange`: the largest size on its way
        self._index_counts: Counter[Value] = Counter()

    def build(self, value: Value, index: Index) -> Expr:
        if (value, index) not in self.built:
            return self._build_along(self._path, value, index)
        return self.built[value, index]

    @recursive
    def _build_along(self, path: _Path, value: Value, index: Index) -> Expr:
        before, self._path = self._path, path._replace(depth=path.depth + 1)
        try:
            expr = self.built[value, index] = self._build(value, index)
        finally:
            self._path = before
        self._index_counts[value] += 1
        return expr

    def _is_read_too_often(self, value: Value) -> bool:
        return self._index_counts[value] >= _MAX_INDICES

    def _build(self, value: Value, index: Index) -> Expr:
        if value in self.interior:
            if self._is_read_too_often(value):
                raise refusal.too_large()
            try:
                return self._with_gradients(value, _within_limit(self._follow(value, index)))
            except Unsupported:
                raise refusal.unsupported(value) from None
        variables = variables_in(index)
        is_matrix = any(v.is_key for v in variables) and not self._rows.isdisjoint(variables)
        self._path = self._path._replace(vectors=self._path.vectors + (not is_matrix))
        is_near = self._path.depth <= _MAX_DEPTH and self._path.vectors <= _MAX_VECTOR_DEPTH
        if is_near and not value.replaced and not self._is_read_too_often(value):
            with contextlib.suppress(Unsupported):
                expr = self._follow(value, index)
                if not is_matrix:
                    self._note_range_size(value)
                if is_matrix or _cheaper_than_loading(expr, self._decodes, self._is_made_from_range(value, expr)):
                    return self._with_gradients(value, _within_limit(expr))
        return self.loaded(value, index)

    def _note_range_size(self, value: Value) -> None:
        sizes = [self._range_sizes[source] for source in value.inputs if source in self._range_sizes]
        if sizes or value.name == "arange":
            self._range_sizes[value] = max([self.indexer.sizes.count(value.shape), *sizes])

    def _is_made_from_range(self, value: Value, expr: Expr) -> bool:
        """Whether it is made from a range and from smaller tensors, as `start + step * arange(n)` is."""
        if (size := self._range_sizes.get(value)) is None:
            return False
        return all(self.indexer.sizes.count(tensor.shape) < size for tensor in loaded_values(expr))

    def _with_gradients(self, value: Value, expr: Expr) -> Expr:
        if not self.trains:
            return expr
        if value.hides_gradients:
            raise Unsupported
        expr = stop_gradient_at_root(expr)
        return stop_gradient(expr) if value.stops_gradients else expr

    def loaded(self, value: Value, index: Index) -> Expr:
        dtype = DType.FLOAT32 if value.dtype == torch.float64 else dtype_of(value.dtype)
        if (number := self._uniform_number(value)) is not None:
            return const(number, dtype)
        return load(value, dtype, map(self._coordinate, index, value.shape))

    def _coordinate(self, position: Position, size: Size) -> Expr:
        expr = self.indexer.expr(position)
        if self._path.windows and not self.indexer.within(position, 0, size):
            return clamped(expr, self.indexer.expr(Position(offset=size)))
        return expr

    def _follow(self, value: Value, index: Index) -> Expr:
        if value in self._products:
            return node(MatchOp.PRODUCT, DType.FLOAT32, value=MatmulElement(value, index))
        if source := views.source_of(self.indexer, value, index):
            return self.build(*source)
        passes_on = value.replicates_its_input or (value.name == BOUNDARY and self._crosses_subgraphs)
        if passes_on and value not in self.interior:
            return self.build(value.inputs[0], index)
        if value.draws and value in self.interior:
            return dropout.build_dropout(self, value, index)
        if value.name == "constant" and value.args:
            return self.number(value.args[0], value)
        if value.name == "partial write" and value.kwargs["window"]:
            return self._partly_written(value, index)
        if value.op is None:
            raise Unsupported
        if value in self.interior and reductions.is_reduction(value):
            return reductions.build_reduction(self, value, index)
        if value.name == "embedding" and self.trains and value.named["padding_idx"] >= 0:
            table, at = embedding_source(self, value, index)
            entry, is_padding = self.build(table, at), apply("eq", self.indexer.expr(at[0]), value.named["padding_idx"])
            return where(is_padding, stop_gradient(entry), entry)
        if value.name in GATHERS:
            return self.build(*GATHERS[value.name](self, value, index))
        if value.name in RULES:
            return RULES[value.name](self, value, index)
        if pointwise.is_pointwise(value):
            return pointwise.translate(value, lambda argument: self.argument(argument, index))
        raise Unsupported

    def _partly_written(self, value: Value, index: Index) -> Expr:
        """`x[a:b] += y` as `where(inside, part, whole)`. The part's index is not clamped, so both read one score."""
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
            return self.build(whole, index)
        outside, self._path = self._path, self._path._replace(windows=self._path.windows + 1)
        try:
            written = self.build(part, at)
        finally:
            self._path = outside
        result = where(inside, written, self.build(whole, index))
        if value not in self.interior and len(walk(result)) > _MAX_PATCHWORK_NODES:
            raise Unsupported
        return result

    def argument(self, argument: Any, index: Index) -> Expr:
        if isinstance(argument, Value):
            return self.build(argument, broadcast(index, argument))
        if isinstance(argument, torch.SymInt):
            return self.indexer.expr(Position(offset=size_of(argument)))
        if isinstance(argument, (torch.SymFloat, torch.SymBool)):
            if not has_hint(argument):
                raise Unsupported
            argument = guard_scalar(argument)
        if not isinstance(argument, (bool, int, float)):
            raise Unsupported
        return const(argument)

    def number(self, argument: Any, example: Value) -> Expr:
        return converted(
            self.argument(argument, ()), torch.float32 if example.dtype == torch.float64 else example.dtype
        )

    def looked_up(self, indices: Value, index: Index, size: Size, wraps: bool = False) -> Position:
        """The position that a tensor of indices gives. One that may be out of range is clamped, and joins `checks`."""
        if dtype_of(indices.dtype) is DType.BOOL or indices.dtype == torch.uint8:
            raise Unsupported
        expr = self.build(indices, index)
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
        return Position({clamped(expr, length): 1})


def loaded_values(expr: Expr) -> set[Value]:
    return {part.value_as(Value) for part in walk(expr) if part.op == "load"}


def _within_limit(expr: Expr) -> Expr:
    if operation_count(expr) > _MAX_BUILT_NODES:
        raise refusal.too_large()
    return expr


def _before_broadcast(indices: Value) -> Value:
    while indices.name in ("expand", "unsqueeze", "repeat") and 0 not in indices.shape:
        indices = indices.inputs[0]
    return indices


def _cheaper_than_loading(expr: Expr, decodes: bool, is_made_from_range: bool) -> bool:
    """Whether to inline a vector. Inductor would compute it once, but the kernel computes it for each tile."""
    nodes = [x for x in walk(expr) if x.args or x.op == "load"]
    loads = [x for x in nodes if x.op == "load"]
    if expr.op == "load":
        return len(loads) == 1
    if len(nodes) > _MAX_VECTOR_NODES or any(x.op in OPS and OPS[x.op].costly for x in nodes):
        return False
    # If the keys' float positions are inlined, the queries' must be too. Inductor rounds differently, so a mask
    # that compares the two would find a position unequal to itself.
    rounds = any(x.dtype.is_float and x.op in ("add", "sub", "mul", "div", "div_rn", "fma") for x in nodes)
    if rounds and (is_made_from_range or (decodes and len(loads) == 1 and not loads[0].dtype.is_float)):
        return True
    keyed = [x for x in loads if "key" in x.reads]
    if decodes and len(keyed) == 1 and not keyed[0].dtype.is_float:
        return True  # layers may each convert the mask, and can share a schedule only if they load its source
    return not loads or ("key" in expr.reads and not keyed)


def can_follow(value: Value) -> bool:
    has_rule = value.name in GATHERS or value.name in RULES or value.name == "partial write"
    return has_rule or views.moves_data(value) or pointwise.is_pointwise(value)
