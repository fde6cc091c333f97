"""Works out what a candidate computes: walks back from the second matmul, through the softmax, to the first."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...ir.analysis.shifts import differentiates_max, shift_cancels
from ...ir.build import apply, rewrite, where
from ...ir.derivatives import stop_gradient, stop_gradient_at_leaves
from ...ir.dtypes import FROM_TORCH, DType
from ...ir.expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr, const, operation_count
from ...ir.primitives import Stage
from ...ir.spec import MAX_HEAD_SIZE, MAX_LATENT_SIZES, MAX_NODES, NARROW_HEAD_SIZE, Spec
from ...ir.table import STOP_GRADIENT
from ...ir.verify import verify
from ..index.axes import Axes, split_batch
from ..index.builder import ExprBuilder
from ..index.maps import Indexer, Position, Variable, until_settled, variables_in, variables_of
from ..index.strided import View, view_of
from ..index.views import source_of
from ..sharding.shards import ShardedLowering, common, settle_sharding
from ..trace import refusal
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes
from ..trace.values import Value
from . import legality
from .contractions import Candidate, as_contraction, between, first_matmuls
from .dots import DotFinder, Dots, elements_in
from .epilogue import arithmetic_in, build_epilogue, layout_chain
from .operands import Operand, find_operand
from .parts import part_of
from .plain_weights import as_exponentials
from .readouts import Readout, Site, readout_of
from .result import Attention, Match, NoMatch
from .uses import Read, Uses
from .weights import Term, factors, over_statistics, scores_in

_MAX_GUESSES = 64
_HEAD_LIMITS = (("summed", MAX_HEAD_SIZE), ("feature", MAX_HEAD_SIZE))


@dataclass(frozen=True)
class _Guess:
    """What one attempt at a match assumes. An attempt that proves it wrong gives a narrower one."""

    products: Sequence[Value]  # the matmuls that may be dot products of queries and keys, and not biases
    epilogue: Sequence[Value]  # the operators after the second matmul that the kernel takes on


class _Operands(NamedTuple):
    dots: Dots  # the queries and keys
    v: Operand
    features: list[Variable]  # of the values


def match(
    candidate: Candidate, sizes: Sizes, siblings: Sequence[Candidate] = (), epilogue: Sequence[Value] = ()
) -> Match | NoMatch:
    """Raises `Refusal` for an attention that cannot be fused.

    `siblings` apply the same weights to other values, and will fuse too. The kernel takes on the `epilogue` if it
    can, and by default the copies and casts after the second matmul.
    """
    products = first_matmuls(candidate, sizes)
    if not products:
        return NoMatch.NO_FIRST_MATMUL
    if any(sizes.count(value.shape) == 0 for value in (*products, candidate.second.result, *products[0].inputs)):
        raise Refusal("it is empty", "nothing is lost: there is no work to fuse")
    guess = _Guess(products, epilogue or layout_chain(candidate.second.result))
    for _ in range(_MAX_GUESSES):
        outcome = _attempt(candidate, sizes, siblings, guess)
        if not isinstance(outcome, _Guess):
            return outcome
        guess = outcome
    raise refusal.irregular_layout()


def _attempt(
    candidate: Candidate, sizes: Sizes, siblings: Sequence[Candidate], guess: _Guess
) -> Match | NoMatch | _Guess:
    indexer = Indexer(sizes)
    try:
        with refusal.on_stack_overflow():
            return until_settled(lambda: _Attempt(candidate, indexer, guess).run(siblings))
    except Refusal as declined:
        if products := _without_sources_of(declined.culprit, guess.products):
            return replace(guess, products=products)
        raise


def _without_sources_of(culprit: Value | None, products: Sequence[Value]) -> list[Value]:
    """The products that do not feed the culprit: one that does may be a bias, and loadable. Empty if none feeds it."""
    sources = between(products, culprit) if culprit else set()
    return [] if sources.isdisjoint(products) else [value for value in products if value not in sources]


class _Attempt:
    """One walk from the result back to the first matmul, under one guess and one splitting of the variables."""

    def __init__(self, candidate: Candidate, indexer: Indexer, guess: _Guess) -> None:
        self.candidate, self.indexer, self.sizes = candidate, indexer, indexer.sizes
        self.guess, products, epilogue = guess, guess.products, guess.epilogue
        second = candidate.second
        self.target = epilogue[-1] if epilogue else second.result
        self.target_index = tuple(indexer.axis(f"axis{n}", size) for n, size in enumerate(self.target.shape))
        index = self.target_index
        self.epilogue_indices = {}
        for value in reversed(epilogue):
            self.epilogue_indices[value] = index
            index = (source_of(indexer, value, index) or (value, index))[1]
        self.epilogue_indices[second.result] = index
        self.weights_are_detached = False
        self.reads: dict[Value, Read] = {}
        self.side_values = frozenset[Value]()  # what else the epilogue absorbs, such as a gate's sigmoid
        key = indexer.axis("key", second.length)
        indices = second.indices(index, key)
        self.weights_index, self.value_index = indices[candidate.side], indices[1 - candidate.side]
        self.interior = between(products, candidate.weights)
        rows = set(variables_in(self.weights_index)) - set(variables_in(self.value_index))
        needs_grad = any(value.step.needs_grad for value in (*self.interior, second.result))
        self.trains = needs_grad and self.target.step.grad_enabled
        decodes = 1 in candidate.weights.shape[-2:]
        self.builder = ExprBuilder(
            indexer, key, rows, products, self.interior, self.trains, candidate.crosses_subgraphs, decodes
        )
        self.builder.is_part = candidate.is_part

    def run(self, siblings: Sequence[Candidate]) -> Match | NoMatch | _Guess:
        second = self.candidate.second.result
        if self.guess.epilogue and view_of(self.indexer, second, self.epilogue_indices[second]) is None:
            return replace(self.guess, epilogue=())
        if len(self.interior) > 2 * MAX_NODES:
            raise refusal.too_large()
        if self.candidate.weights not in self.interior:
            raise refusal.scores_from_elsewhere()

        weights = self.builder.build(self.candidate.weights, self.weights_index)
        verify(Stage.INDEX, weights)
        self.weights_are_detached = weights.op == STOP_GRADIENT
        weights = weights.args[0] if self.weights_are_detached else weights
        if not self.candidate.has_softmax:
            weights, last = as_exponentials(weights), self.candidate.normalisers[0]
            self.builder.softmax_index = next((at for value, at in self.builder.built if value is last), ())
        by_term = factors(weights, may_drop=True)
        scores = [term.score for term in by_term]
        operands = {term: self._operands(term, factor) for term, factor in by_term.items()}
        firsts = {matmul for found in operands.values() for matmul in found.dots.matmuls}
        if biases := {element.matmul for score in scores for element in elements_in(score)} - firsts:
            return replace(self.guess, products=[value for value in self.guess.products if value not in biases])

        contractions = filter(None, (*map(as_contraction, firsts), self.candidate.second))
        region = self.interior.union(*(contraction.values for contraction in contractions))
        shared = {x for other in siblings for x in (*between(self.guess.products, other.weights), *other.second.values)}
        is_simple = self.candidate.has_softmax and len(by_term) == 1 and not (siblings or self.weights_are_detached)
        uses = Uses(self.builder, region, self.candidate, scores, shared, is_simple and self.candidate.may_read_out)
        uses.follow()
        statistics, self.reads = uses.statistics, uses.reads
        if self.candidate.is_part and (statistics or len(by_term) > 1 or self.weights_are_detached):
            raise refusal.other_columns(self.candidate.normalisers[0])
        shares_weights = () if self.candidate.is_part else shared
        legality.check_shared_parts(region, shares_weights, statistics if self.weights_are_detached else {})

        attentions = []
        for term, factor in by_term.items():
            own = {view: expr for view, expr in statistics.items() if term.score in scores_in(expr)}
            attention = self._attention(term, factor, operands[term], own, alone=len(by_term) == 1)
            if not isinstance(attention, Attention):
                return attention
            attentions.append(attention)

        built = self.builder.built.items()
        followed = {value for (value, _), expr in built if expr.op != "load" or expr.value is not value}
        stepped_over = (value for a in attentions for operand in a.stored_operands for value in operand.bypassed)
        absorbed = self.side_values.union(self.guess.epilogue, stepped_over) - region
        result = common(attention.sharding for attention in attentions).result(self._result)
        return Match(tuple(attentions), result, frozenset(region), absorbed.union(followed - region), absorbed)

    def _operands(self, term: Term, factor: Expr) -> _Operands:
        in_products = (variable for element in elements_in(term.score) for variable in variables_in(element.index))
        read = set(in_products).union(*map(variables_of, (*term.roots, factor)))

        def with_features(features: list[Variable]) -> _Operands:
            values = self.candidate.second.operands[1 - self.candidate.side]
            v = find_operand(self.indexer, values, self.value_index, features)
            dots = DotFinder(self.indexer, self.builder.key).find(term.score, None if self.trains else v, features)
            return _Operands(dots, v, features)

        # Latent values may be wider than a head, even where a view cuts them into blocks that each have a scale.
        narrow, wide = (self._features(read, limit) for limit in (NARROW_HEAD_SIZE, MAX_LATENT_SIZES[0]))
        found = with_features(wide)
        return found if found.dots.rest or wide == narrow else with_features(narrow)

    def _attention(
        self,
        term: Term,
        factor: Expr,
        operands: _Operands,
        statistics: dict[View, Expr],
        alone: bool,
    ) -> Attention | NoMatch | _Guess:
        """The call for one term of the weights. It is `alone` unless its result is summed with others."""
        dots, v, features = operands
        q, k, more = dots.q, dots.k, [dots.rest_of_q] if dots.rest_of_q else []
        if (axes := self._axes((q.view, k.view, v.view), set(dots.free), features, dots.summed)) is None:
            return NoMatch.NOT_ATTENTION
        axes = replace(axes, rest=dots.rest)
        limits = zip(("feature", "rest"), MAX_LATENT_SIZES, strict=True) if dots.rest else _HEAD_LIMITS
        for name, limit in limits:
            if not self.sizes.assume_at_most(axes.size(name), limit):
                too_large = refusal.values_too_wide if name == "feature" and not dots.rest else refusal.head_too_large
                raise too_large(self.sizes.example(axes.size(name)), limit)

        sharding = settle_sharding(
            self.indexer, axes, [x.view for x in (q, k, v, *more)], (*term.roots, factor, *statistics.values())
        )
        lower = ShardedLowering(self.sizes, axes, sharding, self.indexer)
        keys = self.indexer.expr(Position(offset=axes.size("key")))
        resolve = functools.partial(over_statistics, score=term.score, keys=keys)
        rows = [resolve(expr) for expr in (factor, *statistics.values())]
        dtype = FROM_TORCH[self.target.dtype] if alone else DType.FLOAT32
        lowered, output = lower(dots.score), _weighted_by(lower(rows[0]), v.scale)
        if self.weights_are_detached:
            lowered = stop_gradient(lowered)
            output = rewrite(output, lambda expr: stop_gradient(expr) if expr.op == "load" else None)
        layout = self._layout(axes)
        if arithmetic_in(self.guess.epilogue):
            if not alone or not self._is_written_directly(axes, layout):
                return replace(self.guess, epilogue=())
            result, indices = self.candidate.second.result, self.epilogue_indices
            if (epilogue := build_epilogue(self.indexer, result, self.guess.epilogue, indices, features)) is None:
                return replace(self.guess, epilogue=())
            output, self.side_values = epilogue.after(output, lower), epilogue.absorbed
        spec = Spec(stop_gradient_at_leaves(lowered), output, dtype, layout, tuple(map(lower, rows[1:])))
        spec = replace(spec, dropout_mask=term.dropout_mask and lower(term.dropout_mask), latent=bool(dots.rest))
        part = part_of(self.builder, self.candidate.normalisers[0], rows[0]) if self.candidate.is_part else None
        if part:
            if sharding.mesh:
                raise refusal.other_columns(part.rows.value)
            spec = replace(spec, row_outputs=(ROW_MAX, ROW_SUM), any_shift=True)
        if sharding.sequence and self.trains and differentiates_max(spec):
            raise Refusal("its keys are sharded, and the maximum of its rows takes a gradient", None)
        if self.reads and (sharding.mesh or dots.rest):
            raise refusal.weights_escape(next(iter(self.reads)), "weights", returned=False)
        site = Site(self.indexer, axes, dots, term.score, lower, self.target.step)
        readouts = tuple(readout_of(value, read, site) for value, read in self.reads.items())
        spec = _with_readouts(spec, readouts)
        if operation_count(*spec.roots) > MAX_NODES:
            raise refusal.too_large()

        if not spec.has_softmax and "row_sum" in output.reads and torch.float16 in self._dtypes(operands):
            raise Refusal("its weights might overflow float16 before they are divided by their sum")

        checks, dtypes = tuple(dict.fromkeys(self.builder.checks)), self._dtypes(operands)
        q, k, v, *more = (replace(operand, view=sharding.operand(operand.view)) for operand in (q, k, v, *more))
        axes, outputs = sharding.axes(axes), tuple(map(sharding.result, statistics))
        found = Attention(
            spec, axes, (q, k, v), dtypes, lower.slots, outputs, checks, self.indexer, self.trains, sharding
        )
        return replace(found, rest_of_q=next(iter(more), None), part=part, readouts=readouts)

    def _dtypes(self, operands: _Operands) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        """The narrowest that lose nothing: a product of 16-bit numbers is exact in the float32 accumulator."""
        q, k, v_dtype = operands.dots.q, operands.dots.k, operands.v.dtype
        qk_dtype = q.dtype if q.dtype == k.dtype else torch.float32
        # The kernel rounds the weights to V's type, an error that only a 16-bit result hides.
        if next(iter(arithmetic_in(self.guess.epilogue)), self.target).dtype == torch.float32:
            v_dtype = torch.promote_types(v_dtype, self.candidate.weights.dtype)
        if operands.dots.rest and qk_dtype != v_dtype:  # latent values are keys too
            qk_dtype = v_dtype = torch.float32
        return qk_dtype, qk_dtype, v_dtype

    def _features(self, read_by_weights: set[Variable], limit: int) -> list[Variable]:
        """The innermost of the variables that only the values read, up to a head size of `limit`."""
        unread = [v for v in variables_in(self.value_index) if not v.is_key and v not in read_by_weights]
        ordered = [
            v for v in variables_in(self.target_index) if v in unread and v not in variables_in(self.weights_index)
        ]
        while len(ordered) > 1 and self.sizes.count(v.size for v in ordered) > limit:
            ordered.pop(0)
        return ordered

    def _axes(
        self, views: tuple[View, View, View], free: set[Variable], features: list[Variable], summed: list[Variable]
    ) -> Axes | None:
        """None if each row mixes values of its own, as a router does its experts'."""
        q, k, v = (set(view.variables) for view in views)
        outer = [variable for variable in variables_in(self.target_index) if variable not in features]
        sharing = [variable for variable in outer if variable not in k | v]
        if not sharing and k.isdisjoint(outer) and not (q & v).isdisjoint(outer):
            return None
        softmax_axes = [position.variables for position in self.builder.softmax_index]
        queries = [axis for axis in softmax_axes if axis and set(axis) <= free.intersection(sharing)]
        query = max(
            reversed(queries), key=lambda axis: self.sizes.count(variable.size for variable in axis), default=[]
        )
        group = [variable for variable in sharing if variable not in query]
        batch, head = split_batch(self.sizes, [x for x in outer if x not in sharing], bool(group), views)
        return Axes(batch, head, group, query, self.builder.key.variables, features, summed)

    def _layout(self, axes: Axes) -> tuple[int, ...]:
        """The order in memory that the consumer wants, but with features innermost, where the kernels write fast."""
        strides = [self._stride(variables[0]) if variables else None for variables in axes.rows]
        return (*sorted(range(4), key=lambda axis: (strides[axis] is not None, -(strides[axis] or 0))), 4)

    def _is_written_directly(self, axes: Axes, layout: tuple[int, ...]) -> bool:
        """If not, a copy follows the kernel, and Inductor fuses the epilogue's arithmetic into that for free."""
        strides = [self._stride(variable) for axis in layout for variable in (*axes.rows, axes.feature)[axis]]
        return strides == sorted(strides, reverse=True)

    def _stride(self, variable: Variable) -> int:
        return self.sizes.example(self._result.strides[variable])

    @functools.cached_property
    def _result(self) -> View:
        view = view_of(self.indexer, self.target, self.target_index)
        assert view is not None
        return view


def _with_readouts(spec: Spec, readouts: Sequence[Readout]) -> Spec:
    """With their statistics as further row outputs, and last the state that any second pass reads."""
    rows = *spec.row_outputs, *(readout.row_output for readout in readouts if readout.row_output)
    if not (weights := [readout.over_state for readout in readouts if readout.over_state]):
        return replace(spec, row_outputs=rows)
    return replace(spec, row_outputs=(*rows, ROW_MAX, ROW_SUM), any_shift=shift_cancels(spec.output, *rows, *weights))


def _weighted_by(factor: Expr, scale: float) -> Expr:
    """`WEIGHTED * factor * scale`, inside any `where` that zeroes a row: such a row is zero even if it was NaN."""
    if factor.op == "where" and const(0.0) in factor.args[1:]:
        condition, *branches = factor.args
        return where(condition, *(x if x is const(0.0) else _weighted_by(x, scale) for x in branches))
    return apply("mul", WEIGHTED, apply("mul", factor, scale))
