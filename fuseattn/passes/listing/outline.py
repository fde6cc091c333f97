"""Where a softmax's scores come from and where its weights go, judged by operators and shapes alone.

The matcher needs every index and so gives up early. This view is loose enough to find whatever it missed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...torch_private.operators import HigherOrderOperator
from ..index.builder import can_follow
from ..index.gathers import GATHERS
from ..index.pointwise import is_pointwise
from ..index.reductions import SOFTMAXES, is_reduction
from ..match.contractions import as_contraction, nearby
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes
from ..trace.values import BOUNDARY, Trace, Value

ADDED_MATMULS = ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
CONVOLUTIONS = ("convolution", "_convolution")
DISTANCES = ("_cdist_forward", "_euclidean_dist")
_MATMULS = ("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm")
_PRODUCTS = (*_MATMULS, *ADDED_MATMULS, *CONVOLUTIONS)
_SOFTMAXES = (*SOFTMAXES, "_masked_softmax")
_SUMS = ("sum", "mean", "linalg_vector_norm")
_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze")
_COPIES = (*_RESHAPES, "permute", "transpose", "t", "expand", "repeat", "clone", "alias", "detach", "_to_copy")
_ALIASES = (BOUNDARY, "opaque", "partial write")
_MAX_SEARCH = 256  # values visited for one softmax, which keeps the whole linear in the graph
_MAX_COPIES = 8
_UNKNOWN_SIZE = 7  # stands in for a size that depends on data; any number above one would do


@dataclass(frozen=True)
class Use:
    """A product that sums over weights, or an opaque operator that consumes them."""

    product: Value
    values: Value  # the other factor
    length: int  # of the sum
    rows: int  # of the weights that read the same values
    features: int
    obstacle: Value | None = None  # the first operator on the way there that the matcher does not follow

    @property
    def is_matrix_product(self) -> bool:
        return self.rows > 1 and self.features > 1


@dataclass(frozen=True)
class Origin:
    """A value that the scores are made from elementwise, and its axis that the softmax runs along."""

    value: Value
    axis: int


def softmax_axis(value: Value) -> int | None:
    """None unless the value is a softmax, or the exponential of one that is written out."""
    if value.op is None or not value.shape:
        return None
    if value.name in _SOFTMAXES:
        return _axis_of(value)
    if not is_exponential(value):
        return None
    twins = [user for user in value.inputs[0].users if user.name == value.name]
    for total in _in_order(nearby(twins, _followed_users, steps=4)):
        if total.name in (*_SUMS, *_MATMULS) and _is_divisor(total):
            return _axis_of(total) % len(value.shape)
    for shift in _in_order(nearby([value], lambda x: x.inputs if can_follow(x) else (), steps=5)):
        if shift.name in ("logsumexp", "_log_softmax") or (shift.name == "sum" and is_exponential(shift.inputs[0])):
            return _axis_of(shift) % len(value.shape)
    return None


def is_exponential(value: Value) -> bool:
    if value.name == "pow" and value.op is not None:
        return not isinstance(value.args[0], Value)
    return value.name in ("exp", "exp2")


def is_opaque(value: Value) -> bool:
    """Whether a custom or higher-order operator gave it."""
    return "::" in value.name or (_is_skipped(value) and isinstance(value.step.node.target, HigherOrderOperator))


def _is_skipped(value: Value) -> bool:
    """Whether the trace could not run its FX node, after which it is named."""
    return value.op is None and bool(value.inputs) and value.name not in _ALIASES


def _in_order(values: set[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.position)


def _followed_users(value: Value) -> list[Value]:
    return value.users if can_follow(value) or is_exponential(value) else []


def _axes_of(reduction: Value) -> list[int]:
    rank = len(reduction.inputs[0].shape)
    axes = reduction.named.get("dim")
    return [axis % max(rank, 1) for axis in ([axes] if isinstance(axes, int) else axes or range(max(rank, 1)))]


def _axis_of(reduction: Value) -> int:
    return max(_axes_of(reduction))


def _is_divisor(total: Value) -> bool:
    later = nearby(list(total.users), _followed_users, steps=4) | {total}
    divides = any(x.name == "div" and isinstance(x.args[1], Value) and x.args[1] in later for x in later)
    return divides or any(x.name == "reciprocal" for x in later)


def _reduces(value: Value) -> bool:
    if value.name in (*_SOFTMAXES, "_log_softmax") or value.op is None:
        return False
    return is_reduction(value) or value.name in (*_SUMS, "amin", "prod", "var", "std")


def factors_of(product: Value) -> list[Value]:
    if contraction := as_contraction(product):
        return list(contraction.operands)
    return list(product.args[1:3] if product.name in ADDED_MATMULS else product.args[:2])


class Outline:
    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        self._trace, self._sizes = trace, sizes
        self.origins = functools.cache(self._origins)

    def shape(self, value: Value) -> list[int]:
        """At the example's sizes, with no guard on them."""
        if value.fake.is_nested:
            return [_UNKNOWN_SIZE] * value.fake.dim()
        shape = []
        for size in value.shape:
            try:
                shape.append(self._sizes.example(size))
            except Refusal:
                shape.append(_UNKNOWN_SIZE)
        return shape

    def count(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def is_computed(self, value: Value) -> bool:
        """Whether a product lies between the graph's inputs and this value. A layer's weight has none."""
        return value in self._computed

    def is_one_matrix(self, factor: Value) -> bool:
        """Whether a matmul's operand is the same for the whole batch."""
        return all(size == 1 or step == 0 for size, step in zip(factor.shape[:-2], factor.strides, strict=False))

    def use_of(self, weights: Value) -> Use | None:
        return self._uses.get(weights)

    def escapes(self, weights: Value) -> bool:
        """Whether the graph returns them, still as weights."""
        return weights in self._escaping

    @functools.cached_property
    def _computed(self) -> set[Value]:
        found: set[Value] = set()
        for value in self._trace.values:
            if value.name in _PRODUCTS or not found.isdisjoint(value.inputs):
                found.add(value)
        return found

    @functools.cached_property
    def _uses(self) -> dict[Value, Use]:
        """For every value, the product that it would reach if it held weights. One sweep serves all the softmaxes."""
        found: dict[Value, Use] = {}
        for value in reversed(self._trace.values):
            uses = []
            for user in value.live_users():
                if use := self._summed_by(user, value):
                    uses.append(use)
                elif user in found and self._carries(user, value):
                    is_followed = (can_follow(user) and user.name not in GATHERS) or user.draws
                    uses.append(found[user] if is_followed else replace(found[user], obstacle=user))
            if uses:
                found[value] = max(uses, key=lambda use: (use.is_matrix_product, not use.obstacle))
        return found

    @functools.cached_property
    def _escaping(self) -> set[Value]:
        found: set[Value] = set()
        for value in reversed(self._trace.values):
            if value.escapes or any(user in found and self._carries(user, value) for user in value.users):
                found.add(value)
        return found

    def _summed_by(self, user: Value, weights: Value) -> Use | None:
        if is_opaque(user):
            return None if self._carries(user, weights) else Use(user, user, length=1, rows=1, features=1)
        if user.op is None:
            return None
        if user.name == "mul":
            return self._weighted_sum(user, weights)
        if user.name not in _PRODUCTS or weights not in (factors := factors_of(user)):
            return None
        left, right = map(self.shape, factors)
        values = factors[factors[0] is weights]
        if user.name in CONVOLUTIONS:
            return Use(user, values, math.prod(right[1:]), rows=1, features=right[0])
        outer = [left[-2] if len(left) > 1 else 1, right[-1] if len(right) > 1 else 1]
        rows, features = outer if factors[0] is weights else outer[::-1]
        if self.is_one_matrix(values):
            rows *= math.prod(self.shape(weights)[:-2])
        return Use(user, values, left[-1], rows, features) if left[-1] > 1 else None

    def _weighted_sum(self, terms: Value, weights: Value) -> Use | None:
        """A matmul that is written as a product, in which the weights are broadcast over features, and a sum."""
        total = next((user for user in terms.live_users() if user.name in ("sum", "mean")), None)
        values = next((factor for factor in terms.inputs if factor is not weights), None)
        if total is None or values is None:
            return None
        features, rows = (self.count(terms) // max(self.count(self._unrepeated(x)), 1) for x in (weights, values))
        length = self.count(terms) // max(self.count(total), 1)
        return Use(total, values, length, rows, features) if features > 1 else None

    def _unrepeated(self, value: Value) -> Value:
        smallest = value
        for _ in range(_MAX_COPIES):
            if value.name not in _COPIES or not value.inputs:
                break
            value = value.inputs[0]
            smallest = min(smallest, value, key=self.count)
        return smallest

    def _carries(self, user: Value, weights: Value) -> bool:
        """Whether the result is still weights, and not an index, a condition, a row statistic or gated features."""
        if user.dtype in (torch.bool, torch.int64) or user.name in (*_SOFTMAXES, "_log_softmax"):
            return False
        if user.name == "opaque":  # what an operator that the probe cannot run may have left in its arguments
            return user.memory is weights.memory
        if is_opaque(user):
            return self.shape(user) == self.shape(weights)
        if user.name in _PRODUCTS:
            return weights not in factors_of(user)
        if _reduces(user):
            return len(weights.shape) - 1 not in _axes_of(user)
        if is_pointwise(user) and len(user.inputs) > 1:
            before = self._unrepeated(weights)
            return self.count(before) == self.count(user) or self.shape(before)[-2:] == self.shape(user)[-2:]
        return True

    def _origins(self, softmax: Value) -> list[Origin]:
        """Nearest first, and none if they lie too far back. What is constant along the softmax's axis is left out."""
        if not softmax.shape or not self.count(softmax):
            return []
        axis = softmax_axis(softmax)
        found: list[Origin] = []
        pending = [_Axis(softmax, len(softmax.shape) - 1 if axis is None else axis, step=1)]
        seen = {softmax}
        for at in pending:  # the loop appends to it
            value = at.value
            is_hidden = value.name == "input" or is_opaque(value) or _is_skipped(value)
            ends = is_hidden or value.name in (*_PRODUCTS, *DISTANCES) or _reduces(value)
            sources = [] if ends else list(self._sources(at))
            if ends or (not sources and not is_pointwise(value) and any(map(_holds_numbers, value.inputs))):
                found.append(Origin(value, at.axis))
            pending += [source for source in sources if source.value not in seen]
            seen.update(source.value for source in sources)
            if len(seen) > _MAX_SEARCH:
                return []
        return found

    def _sources(self, at: _Axis) -> Iterator[_Axis]:
        """The inputs that vary along the axis, and where it lies in them."""
        value, shape = at.value, self.shape(at.value)
        for source in filter(_holds_numbers, value.inputs):
            before = self.shape(source)
            axis: int | None
            step = at.step
            if value.name in _RESHAPES:
                flat = at.step * math.prod(shape[at.axis + 1 :])
                axis = next((n for n in range(len(before)) if math.prod(before[n + 1 :]) <= flat), None)
                step = 1 if axis is None else flat // max(math.prod(before[axis + 1 :]), 1)
            else:
                axis = _axis_before(value, at.axis, len(before))
            if axis is not None and (before[axis] > 1 or shape[at.axis] == 1):
                yield _Axis(source, axis, step)


@dataclass(frozen=True)
class _Axis:
    value: Value
    axis: int
    step: int  # along that axis from one key to the next, where a view has merged the keys with something else


def _holds_numbers(value: Value) -> bool:
    return value.dtype.is_floating_point


def _axis_before(value: Value, axis: int, rank: int) -> int | None:
    """Where an axis of the result lies in an input of that rank."""
    if value.name == "permute":
        return value.named["dims"][axis] % rank
    if value.name in ("transpose", "t"):
        first, second = value.named.get("dim0", 0) % rank, value.named.get("dim1", 1) % rank
        return {first: second, second: first}.get(axis, axis)
    if value.name in ("select", "unbind"):
        return axis + (axis >= value.named["dim"] % rank)
    if value.name == "stack":
        stacked = value.named["dim"] % (rank + 1)
        return None if axis == stacked else axis - (axis > stacked)
    axis += rank - len(value.shape)
    return axis if axis >= 0 else None
