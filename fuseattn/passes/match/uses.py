"""Follows what else reads a site's scores or weights, to a statistic of the row, a sum, or a matrix to be stored."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.expr import Expr
from ...ir.weights import has_softmax
from ..index.builder import ExprBuilder
from ..index.maps import ZERO, Index, Position, Variable, flattened
from ..index.pointwise import is_pointwise
from ..index.reductions import is_reduction, reduced_axis
from ..index.strided import View, view_of
from ..index.views import from_start, moves_data, replaced
from ..trace import refusal
from ..trace.refusal import Refusal
from ..trace.sizes import product
from ..trace.values import Size, Value
from .contractions import Candidate
from .plain_weights import as_exponentials
from .weights import scores_in

_COPIES = ("clone", "alias", "detach", "expand")
_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")


class Window(NamedTuple):
    """The range of a variable that a slice keeps."""

    start: Size
    length: Size


@dataclass(frozen=True)
class Read:
    """An array of the scores or weights that other code needs: itself, or only a `reduction` of it."""

    view: View
    expr: Expr
    windows: Mapping[Variable, Window]
    reduction: Value | None = None


@dataclass
class Uses:
    """`region` grows by the operators on the way. Uses by the `shared` values are left to their own sites."""

    builder: ExprBuilder
    region: set[Value]
    candidate: Candidate
    scores: Collection[Expr]
    shared: Collection[Value]
    may_read_out: bool  # whether a second pass is allowed, or only statistics
    statistics: dict[View, Expr] = field(default_factory=dict)  # the reductions of the row, such as a log-sum-exp
    reads: dict[Value, Read] = field(default_factory=dict)  # by the value that each replaces

    def follow(self) -> None:
        self._indices: dict[Value, Index] = {}
        self._windows: dict[Value, dict[Variable, Window]] = {}
        self._sources: dict[Value, Value] = {}  # for each value that joins the region, the one that led to it
        for (value, index), built in self.builder.built.items():
            if value in self.region and ("key" in built.reads or value not in self._indices):
                self._indices[value] = index
        self._pending = sorted(self.region - {self.candidate.second.result}, key=lambda value: value.position)
        for value in self._pending:  # the loop appends to it
            self._follow_users(value)
        for value, source in self._sources.items():  # torch computes what follows from a stored matrix
            if source not in self.region or source in self.reads:
                self.region.discard(value)
                self.reads.pop(value, None)
        left = self._windows.keys() - self.region
        self.builder.built = {key: expr for key, expr in self.builder.built.items() if key[0] not in left}
        self.statistics = {view: expr for view, expr in self.statistics.items() if view.value in self.region}

    def _follow_users(self, value: Value) -> None:
        outside = [user for user in value.live_users() if user not in self.region and user not in self.shared]
        if value.replaced or not (outside or value.escapes):
            return
        view = self._view(value)
        if view and not self._windows.get(value) and (statistic := self._statistic(value, view)):
            self.statistics[view] = statistic
        elif value.escapes or view is None:
            self._store(value, value if value.escapes else outside[0])
        elif stuck := [user for user in outside if not self._joins(user, value)]:
            self._store(value, stuck[0])

    def _refusal(self, value: Value, reader: Value) -> Refusal:
        what = "weights" if value.position >= self.candidate.normalisers[0].position else "scores"
        is_returned = reader.escapes and (reader is value or reader.is_view)
        return refusal.weights_escape(reader, what, is_returned)

    def _view(self, value: Value) -> View | None:
        """None unless it holds every element of the value."""
        view = view_of(self.builder.indexer, value, self._indices[value]) if value in self._indices else None
        windows = self._windows.get(value, {})
        sizes = (windows[x].length if x in windows else x.size for x in view.variables) if view else ()
        return view if view and self.builder.indexer.sizes.equal(product(sizes), product(value.shape)) else None

    def _built(self, value: Value) -> Expr | None:
        try:
            return self.builder.build(value, self._indices[value])
        except Refusal:
            return None

    def _statistic(self, value: Value, view: View) -> Expr | None:
        """The value's expression if it is one float a row, which follows from the statistics of one of the scores."""
        if (expr := self._built(value)) is None or "key" in expr.reads or not expr.dtype.is_float:
            return None
        try:
            expr = expr if all(map(has_softmax, self.scores)) else as_exponentials(expr)
            read = scores_in(expr)
        except Refusal:
            return None
        return expr if len(read) == 1 and read.issubset(self.scores) else None

    def _joins(self, user: Value, value: Value) -> bool:
        """Whether the user can do without the value in memory. If so, it is now in the region."""
        index, windows = self._indices[value], dict(self._windows.get(value, {}))
        if user.replaced:  # an earlier site gives it
            self.region.add(user)
            return True
        if user.op is None or (self.builder.trains and user.hides_gradients):
            return False
        if (is_reduction(user) or user.name == "mean") and user.shape != value.shape:
            joins = self._is_statistic(user, value) or self._is_read_out(user, value)
        elif user.shape == value.shape and (is_pointwise(user) or user.name in _COPIES):
            joins = self._adds(user, index, windows) and self._built(user) is not None
        elif joins := self.may_read_out and (moved := self._moved(user, value, windows)) is not None:
            assert moved is not None
            self._adds(user, moved, windows)
            self.builder.built[user, moved] = self.builder.build(value, index)
        if joins:
            self.region.add(user)
            self._sources[user] = value
            self._pending += [user] * (user not in self.reads)
        else:
            self.builder.interior.discard(user)
        return joins

    def _adds(self, user: Value, index: Index, windows: dict[Variable, Window]) -> bool:
        self._indices[user], self._windows[user] = index, windows
        self.builder.interior.add(user)
        return True

    def _is_statistic(self, reduction: Value, value: Value) -> bool:
        index, axis = self._indices[value], reduced_axis(reduction)
        if axis is None or self._windows.get(value) or not any(x.is_key for x in index[axis].variables):
            return False
        self._adds(reduction, replaced(index, axis, *[ZERO] * (len(reduction.shape) == len(index))), {})
        if not reduction.dtype.is_floating_point:  # as by `(scores == -inf).all(-1)`, whose users may give one
            return self._built(reduction) is not None
        return (view := self._view(reduction)) is not None and self._statistic(reduction, view) is not None

    def _is_read_out(self, reduction: Value, value: Value) -> bool:
        is_known = reduction.name in ("sum", "mean", "amax") or (reduction.name == "max" and reduction.part is None)
        if read := is_known and reduction.dtype.is_floating_point and self._read(value, reduction):
            self.reads[reduction] = read
        return bool(read)

    def _read(self, value: Value, reduction: Value | None = None) -> Read | None:
        view, expr = self._view(value), self._built(value) if value in self._indices else None
        if not (self.may_read_out and view and expr and expr.dtype.is_float and {"key", "score"} <= expr.reads):
            return None
        return Read(view, expr, self._windows.get(value, {}), reduction)

    def _store(self, value: Value, reader: Value) -> None:
        """Or the nearest value on the way to it that can be stored."""
        stored = value
        while not self._may_store(stored):
            if (stored := self._sources.get(stored) or stored.inputs[0]) not in self.region:
                raise self._refusal(value, reader)
        if not (read := self._read(stored)):
            raise self._refusal(value, reader)
        self.reads[stored] = read

    def _may_store(self, value: Value) -> bool:
        """Not a view or a later write, which have aliases, unless it is a slice that nothing could tell from a copy."""
        if not value.dtype.is_floating_point or (value in self._sources and value in value.memory.writes):
            return False
        is_seen = any(alias.escapes for alias in value.memory.values)
        is_written = any(step.number > value.step.number for step in value.memory.changes)
        return not value.is_view or (bool(self._windows.get(value)) and not (is_seen or is_written))

    def _moved(self, user: Value, value: Value, windows: dict[Variable, Window]) -> Index | None:
        """The index at which a view holds the value's element. A slice adds to the `windows`."""
        index, named = self._indices[value], user.named
        if not moves_data(user) or 0 in user.shape or not index:
            return None
        if user.name == "permute":
            return tuple(index[axis] for axis in named["dims"])
        if user.name == "transpose":
            first, second = (named[name] % len(index) for name in ("dim0", "dim1"))
            return replaced(replaced(index, first, index[second]), second, index[first])
        if user.name in _RESHAPES:
            return self._reshaped(index, value, user.shape, bool(windows))
        if user.name not in ("slice", "select") or named.get("step", 1) != 1:
            return None
        axis, selects = named["dim"] % len(index), user.name == "select"
        if not selects and user.shape == value.shape:
            return index
        variables = index[axis].variables
        if len(variables) > 1 or index[axis] != flattened(variables):
            return None
        start = from_start(self.builder.indexer, named["index" if selects else "start"], value.shape[axis])
        windows |= dict.fromkeys(variables, Window(start, 1 if selects else user.shape[axis]))
        return replaced(index, axis, *([] if selects else [index[axis] + -start]))

    def _reshaped(self, index: Index, value: Value, shape: tuple[Size, ...], has_windows: bool) -> Index | None:
        """None where it would cut through a variable."""
        if [size for size in shape if size != 1] == [size for size in value.shape if size != 1]:
            kept = (at for at, size in zip(index, value.shape, strict=True) if size != 1)
            return tuple(ZERO if size == 1 else next(kept) for size in shape)
        view, sizes = self._view(value), self.builder.indexer.sizes
        if has_windows or view is None:
            return None
        variables, result = view.variables, list[Position]()
        for size in shape:
            counts = (n for n in range(len(variables) + 1) if sizes.equal(product(x.size for x in variables[:n]), size))
            if (count := next(counts, None)) is None:
                return None
            result.append(flattened(variables[:count]))
            variables = variables[count:]
        return tuple(result)
