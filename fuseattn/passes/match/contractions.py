"""Sums of products along one axis, in any spelling, and which of them look like the second half of an attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..index.builder import can_follow
from ..index.maps import ZERO, Index, Position
from ..index.pointwise import is_pointwise
from ..index.reductions import MATMULS, SOFTMAXES, is_reduction, reduced_axis
from ..index.views import broadcast, moves_data, replaced
from ..trace.sizes import Sizes
from ..trace.values import BOUNDARY, Size, Trace, Value

_OTHER_PRODUCTS = ("addmm", "convolution", "_scaled_mm", "_grouped_mm")
_SELECTIONS = ("topk", "sort", "index", "gather")
_MAX_SEARCH = 2000
_WIDEST_PLAIN_HEAD = 256


@dataclass(frozen=True)
class Contraction:
    result: Value
    operands: tuple[Value, Value]
    summed_axis: int | None = None  # where it is spelled `(a * b).sum(axis)`

    @property
    def length(self) -> Size:
        """Of the sum. Not cached, since the match may specialise a symbol."""
        if self.summed_axis is not None:
            return self.result.inputs[0].shape[self.summed_axis]
        return self.operands[0].shape[-1]

    def indices(self, index: Index, summed: Position) -> tuple[Index, Index]:
        """Where each operand is read, for one term of one element of the result."""
        if self.result.name == "mv":
            return (index[0], summed), (summed,)
        if (axis := self.summed_axis) is None:
            return (*index[:-1], summed), (*index[:-2], summed, index[-1])
        if not self.result.named["keepdim"]:
            index = (*index[:axis], ZERO, *index[axis:])
        left, right = (broadcast(replaced(index, axis, summed), operand) for operand in self.operands)
        return left, right

    @property
    def values(self) -> list[Value]:
        """What eager computes for it."""
        return [self.result, self.result.inputs[0]] if self.result.name == "sum" else [self.result]


def as_contraction(value: Value) -> Contraction | None:
    if value.op is None:
        return None
    if value.name in MATMULS:
        return Contraction(value, (value.args[0], value.args[1]))
    return _multiplied_and_summed(value) if value.name == "sum" else None


def _multiplied_and_summed(total: Value) -> Contraction | None:
    """A matmul if one factor is broadcast against the other, both run along the axis and only the sum is read."""
    terms = total.inputs[0]
    if terms.name != "mul" or len(terms.inputs) != 2 or terms.escapes or len(list(terms.live_users())) != 1:
        return None
    if (axis := reduced_axis(total)) is None:
        return None
    (left, right), from_end = terms.inputs, axis - len(terms.shape)
    along = all(len(x.shape) >= -from_end and x.shape[from_end] == terms.shape[axis] for x in (left, right))
    floats = left.dtype.is_floating_point and right.dtype.is_floating_point
    return Contraction(total, (left, right), axis) if along and floats and left.shape != right.shape else None


@dataclass(frozen=True)
class Candidate:
    """A contraction that has weights as one operand: normalised ones, or a function of another contraction."""

    second: Contraction
    side: int  # which operand the weights are
    # The softmaxes that they come from, or the exponentials of those written out, or else the last elementwise step.
    normalisers: list[Value]
    has_softmax: bool = True
    may_read_out: bool = True  # whether other readers of its weights may get a second pass: see `readouts.py`
    is_part: bool = False  # whether it reads only some of the softmax's keys: see `parts.py`
    crosses_subgraphs: bool = False  # whether to follow its masks and biases into and out of subgraphs

    @property
    def weights(self) -> Value:
        return self.second.operands[self.side]


def candidates(trace: Trace, sizes: Sizes) -> Iterator[Candidate]:
    normalised_by: dict[Value, list[Value]] = {}
    computed_by: dict[Value, Value | None] = {}  # for what follows from a contraction, its last elementwise step if any
    for value in trace.values:
        if not value.live:
            continue
        if contraction := as_contraction(value):
            sides = [*enumerate(contraction.operands)]
            found = [Candidate(contraction, n, normalised_by[x]) for n, x in sides if x in normalised_by]
            found += [
                Candidate(contraction, n, [last], has_softmax=False) for n, x in sides if (last := computed_by.get(x))
            ]
            yield from found[:1]
            if _may_be_dot_products(contraction):
                computed_by[value] = None
        elif value.name in SOFTMAXES or (value.name in ("exp", "exp2") and _is_normalised(value)):
            normalised_by[value] = [value]
        elif carriers := [x for x in value.inputs if x in normalised_by and _keeps_weights(value, x, sizes)]:
            normalised_by[value] = list(dict.fromkeys(found for x in carriers for found in normalised_by[x]))
        elif sources := [x for x in value.inputs if x in computed_by and _is_elementwise(value, x, sizes)]:
            computed_by[value] = computed_by[sources[0]] if moves_data(value) or value.name == "_to_copy" else value


def _may_be_dot_products(contraction: Contraction) -> bool:
    """Without a softmax to vouch for it, a matmul must be narrow, and no layer's."""
    is_narrow = not isinstance(length := contraction.length, int) or length <= _WIDEST_PLAIN_HEAD
    return is_narrow and not any(map(is_parameter, contraction.operands))


def is_parameter(value: Value) -> bool:
    while moves_data(value) or value.name == "_to_copy":
        value = value.inputs[0]
    return isinstance(value.fake, torch.nn.Parameter)


def _is_elementwise(value: Value, source: Value, sizes: Sizes) -> bool:
    return (can_follow(value) or bool(value.draws)) and _keeps_weights(value, source, sizes)


def _is_normalised(exp: Value) -> bool:
    """Whether an exponential is part of a softmax written out by hand: it is summed, or shifted by a log-sum-exp."""
    twins = [user for user in exp.inputs[0].users if user.name == exp.name]
    after = nearby(twins, lambda value: value.users if can_follow(value) else (), steps=3)
    before = nearby([exp], lambda value: value.inputs if can_follow(value) else (), steps=4)
    summed = any(value.name == "sum" and not as_contraction(value) for value in after)
    return summed or any(value.name in ("logsumexp", "_log_softmax") for value in before)


def nearby(start: list[Value], adjacent: Callable[[Value], Iterable[Value]], steps: int) -> set[Value]:
    """The values within so many steps of the start."""
    found = edge = set(start)
    for _ in range(steps):
        edge = {other for value in edge for other in adjacent(value)} - found
        found = found | edge
    return found


def _keeps_weights(value: Value, source: Value, sizes: Sizes) -> bool:
    """Whether a value still holds the weights, so that a matmul of it is worth a match or a refusal."""
    if is_reduction(value) or value.name in (*_OTHER_PRODUCTS, *_SELECTIONS, "mean", BOUNDARY):
        return False
    if moves_data(value):
        return True
    if not all(isinstance(size, int) for size in (*value.shape, *source.shape)):
        return can_follow(value) or bool(value.draws)
    if is_pointwise(value) and len(source.shape) > 2 and source.shape[-2:] == value.shape[-2:]:
        return True  # also where one head's weights are broadcast to many
    return sizes.count(source.shape) / 2 <= sizes.count(value.shape) <= sizes.count(source.shape) * 2


def first_matmuls(candidate: Candidate, sizes: Sizes) -> list[Value]:
    """The contractions that feed the softmax, nearest first."""
    found: list[Value] = []
    pending = [source for normaliser in candidate.normalisers for source in normaliser.inputs]
    least = min(sizes.count(source.shape[-2:]) for source in pending) // 2
    seen = set(pending)
    for value in pending:  # the loop appends to it
        if value.replaced:
            continue
        if as_contraction(value):
            found.append(value)
        elif value.name not in _OTHER_PRODUCTS and len(seen) < _MAX_SEARCH:
            if candidate.is_part and value.name == "cat":  # one source may have far fewer keys than the others
                least = min(least, *(sizes.count(x.shape[-2:]) // 2 for x in value.inputs))
            fresh = [x for x in value.inputs if x not in seen and sizes.count(x.shape) >= least]
            seen.update(fresh)
            pending += fresh
    return found


def between(sources: Sequence[Value], end: Value) -> set[Value]:
    """The values that are computed from a source and that `end` is computed from, both ends included."""
    earliest = min(source.position for source in sources)
    ancestors, pending = {end}, [end]
    while pending:
        value = pending.pop()
        fresh = [x for x in value.inputs if x.position >= earliest and x not in ancestors and value not in sources]
        ancestors.update(fresh)
        pending += fresh
    inside = ancestors.intersection(sources)
    for value in sorted(ancestors, key=lambda value: value.position):
        # Another matmul of the scores is outside the site. `legality.py` refuses that use.
        if not inside.isdisjoint(value.inputs) and not as_contraction(value):
            inside.add(value)
    return inside
