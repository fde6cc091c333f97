"""Turns what other code reads of a site into a second pass over its scores, given each row's maximum and sum."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...ir.build import any_of, apply, negate, substitute, where
from ...ir.derivatives import stop_gradient_at_leaves, takes_gradients
from ...ir.dtypes import FROM_TORCH, DType
from ...ir.expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr, load, operation_count
from ...ir.spec import MAX_NODES, Spec
from ...ir.table import WEIGHT
from ..index.axes import Axes
from ..index.builder import loaded_values
from ..index.lowering import Lowering, Slots
from ..index.maps import Indexer, Position, Variable, flattened
from ..index.reductions import key_max, key_sum
from ..index.strided import Axis, View
from ..trace import refusal
from ..trace.refusal import Refusal
from ..trace.values import Size, Step, Value
from .dots import Dots, products_in
from .plain_weights import ORDINARY, mask_of
from .uses import Read, Window
from .weights import over_statistics

QUERY_AXIS, KEY_AXIS = 3, 4


@dataclass(frozen=True)
class Readout:
    """An array over the site's axes, which gives a value of the trace, by itself or through that value's reduction."""

    value: Value
    array: View  # an axis that the kernel has reduced is left without variables
    axes: Axes
    reduces: bool  # whether the value's operator is yet to be applied
    divisor: Size = 1  # for a mean
    row_output: Expr | None = None  # if the site's own kernel gives the array
    # Otherwise, the arguments of a second pass. The last two tensors that it loads are the row's maximum and sum.
    spec: Spec | None = None
    operands: tuple[View, ...] = ()  # Q and K
    slots: Slots | None = None
    summed_axis: int | None = None  # None if it stores a matrix
    over_state: Expr | None = None  # its weight, as a function of the softmax's state

    @property
    def is_matrix(self) -> bool:
        return self.spec is not None and self.summed_axis is None

    @property
    def trains(self) -> bool:
        return self.value.fake.requires_grad and (self.spec is None or takes_gradients(self.spec.score))


@dataclass(frozen=True)
class Site:
    indexer: Indexer
    axes: Axes
    dots: Dots
    score: Expr  # before the operands' scales were moved into it
    lower: Callable[[Expr], Expr]  # for the site's own spec
    end: Step


def readout_of(value: Value, read: Read, site: Site) -> Readout:
    try:
        return _readout(value, read, site)
    except Refusal:
        raise refusal.weights_escape(value, "weights", returned=False) from None


def _readout(value: Value, read: Read, site: Site) -> Readout:
    is_late = any(loaded.step.number > site.end.number for loaded in loaded_values(read.expr))
    if is_late or not set(products_in(read.expr)) <= set(products_in(site.score)):
        raise refusal.irregular_layout()
    keys, cut = site.indexer.expr(Position(offset=site.axes.size("key"))), _Cut(read.windows)
    array, axes = cut.view(read.view), cut.axes(site.axes)
    summed, axis = _reduced_by_the_kernel(read.reduction, array, axes)
    if summed is not None:
        array = replace(array, axes=tuple(Axis((), 0, 1) if n == axis else x for n, x in enumerate(array.axes)))
    is_sum = read.reduction is not None and read.reduction.name in ("sum", "mean")
    divisor = axes.size("key" if summed == KEY_AXIS else "query") if summed and value.name == "mean" else 1
    found = Readout(value, array, axes, read.reduction is not None, divisor)
    if summed == KEY_AXIS and not read.windows:
        with contextlib.suppress(Refusal):
            statistic = over_statistics((key_sum if is_sum else key_max)(read.expr), site.score, keys)
            return replace(found, row_output=site.lower(statistic))
    if not is_sum:
        found, summed = replace(found, array=cut.view(read.view)), None

    factor = site.dots.q.scale * site.dots.k.scale
    weights = stop_gradient_at_leaves(over_statistics(read.expr, site.score, keys))
    weights = substitute(weights, {leaf: apply("mul", leaf, factor) for leaf in products_in(weights)})
    score = apply(WEIGHT, weights)
    if summed is not None:  # a row that hides every key has NaNs or equal weights for all, so there none is skipped
        score = where(any_of(mask_of(weights).visible, negate(apply("lt", ORDINARY[0], ROW_MAX))), score, -math.inf)
    lower = _CutLowering(site, axes, cut)
    over_state, lowered = lower(weights), lower(score)
    row = [lower(site.indexer.expr(flattened(variables))) for variables in site.axes.rows]
    state = {x: load(len(lower.slots.tensors) + n, DType.FLOAT32, row) for n, x in enumerate((ROW_MAX, ROW_SUM))}
    spec = Spec(substitute(lowered, state), WEIGHTED, FROM_TORCH[read.view.value.dtype])
    if operation_count(spec.score) > MAX_NODES:
        raise refusal.too_large()
    operands = cut.view(site.dots.q.view), cut.view(site.dots.k.view)
    return replace(found, spec=spec, operands=operands, slots=lower.slots, summed_axis=summed, over_state=over_state)


def _reduced_by_the_kernel(reduction: Value | None, array: View, axes: Axes) -> tuple[int | None, int | None]:
    """The keys or else the queries, as an axis of the kernel and as one of the array."""
    if reduction is not None:
        dims = reduction.named.get("dim") or range(len(array.axes))
        for summed, variables in ((KEY_AXIS, axes.key), (QUERY_AXIS, axes.query)):
            for dim in dims:
                if variables and array.axes[dim].variables == tuple(variables):
                    return summed, dim % len(array.axes)
    return None, None


@dataclass(frozen=True)
class _Cut:
    """Restricts variables to their windows, and counts each from its window's start."""

    windows: Mapping[Variable, Window]

    def variable(self, variable: Variable) -> Variable:
        return replace(variable, size=self.windows[variable].length) if variable in self.windows else variable

    def axes(self, axes: Axes) -> Axes:
        return Axes(**{name: [*map(self.variable, variables)] for name, variables in vars(axes).items()})

    def position(self, position: Position) -> Position:
        start = sum(position.terms.get(variable, 0) * window.start for variable, window in self.windows.items())
        terms = {self.variable(x) if isinstance(x, Variable) else x: factor for x, factor in position.terms.items()}
        return Position(terms, position.offset + start)

    def view(self, view: View) -> View:
        def cut(axis: Axis) -> Axis:
            if not self.windows.keys().isdisjoint(axis.variables[1:]):
                raise refusal.irregular_layout()
            start = self.position(flattened(axis.variables) * axis.step + axis.start).offset
            return Axis(tuple(map(self.variable, axis.variables)), start, axis.step)

        return View(view.value, tuple(map(cut, view.axes)))


class _CutLowering(Lowering):
    def __init__(self, site: Site, axes: Axes, cut: _Cut) -> None:
        super().__init__(site.indexer.sizes, axes)
        self._cut = cut

    def _position(self, position: Position) -> Expr:
        return super()._position(self._cut.position(position))
