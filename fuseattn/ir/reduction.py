"""The softmax as a reduction over the keys, on torch tensors. The kernels compute the same equations tile by tile.

For one query, with scores `s[j]` and values `v[j]` over a set of keys `j`, the state is

    row_max     = max(s[j])
    row_sum     = sum(p[j])                             where p[j] = exp(s[j] - row_max)
    accumulator = sum(p[j] * dropout_mask[j] * v[j])

Over no keys, or where every score is -inf, it is `(-inf, 0, 0)`. The states `a` and `b` of two disjoint sets merge by

    row_max     = max(a.row_max, b.row_max)
    row_sum     = a.row_sum     * exp(a.row_max - row_max) + b.row_sum     * exp(b.row_max - row_max)
    accumulator = a.accumulator * exp(a.row_max - row_max) + b.accumulator * exp(b.row_max - row_max)

which is associative and commutative up to rounding, so the keys may be split in any way. A spec's outputs are
expressions of the final state: a plain softmax is `accumulator / row_sum`, its log-sum-exp `row_max + log(row_sum)`.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .evaluate import Captured, evaluate
from .expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr

State = TypeVar("State")


class KeyBlock(NamedTuple):
    """One or more keys, as some queries see them. The numbers are float32."""

    scores: Tensor  # (batch, head, group, query, key), after the spec's score expression
    values: Tensor  # (batch, head, key, feature), which a group shares
    dropout_mask: Tensor | None = None  # broadcasts against the scores; false where a weight is dropped


class Reduction(abc.ABC, Generic[State]):
    """How the scores and values of a row's keys become its results, in whatever order the keys come."""

    @abc.abstractmethod
    def start(self, shape: Sequence[int], device: torch.device) -> State:
        """The state over no keys, for a result of this shape."""

    @abc.abstractmethod
    def partial(self, block: KeyBlock) -> State:
        """The state over these keys alone."""

    @abc.abstractmethod
    def merge(self, left: State, right: State) -> State:
        """The state over the keys of both."""

    @abc.abstractmethod
    def leaves(self, state: State) -> dict[str, Tensor]:
        """The state, by the names under which a spec's outputs read it."""

    def step(self, state: State, block: KeyBlock) -> State:
        return self.merge(state, self.partial(block))

    def finish(self, state: State, output: Expr, indices: Mapping[str, Tensor], captured: Captured) -> Tensor:
        """One of a spec's outputs. `indices` gives the positions of these rows and features along each axis."""
        leaves = self.leaves(state)
        return evaluate(output, {**indices, **leaves}, captured, next(iter(leaves.values())).device)


class SoftmaxState(NamedTuple):
    row_max: Tensor  # (batch, head, group, query, 1)
    row_sum: Tensor  # the same
    accumulator: Tensor  # (batch, head, group, query, feature). Expressions call it `weighted`


def shifted_exp(scores: Tensor, row_max: Tensor) -> Tensor:
    """`exp(scores - row_max)`, but zero and not NaN in a row whose scores are all -inf."""
    return (scores - row_max.masked_fill(row_max == -math.inf, 0.0)).exp_()


class Softmax(Reduction[SoftmaxState]):
    def start(self, shape: Sequence[int], device: torch.device) -> SoftmaxState:
        row_max = torch.full((*shape[:-1], 1), -math.inf, dtype=torch.float32, device=device)
        return SoftmaxState(row_max, torch.zeros_like(row_max), row_max.new_zeros(shape))

    def partial(self, block: KeyBlock) -> SoftmaxState:
        row_max = block.scores.amax(-1, keepdim=True)
        weights = shifted_exp(block.scores, row_max)
        row_sum = weights.sum(-1, keepdim=True)
        if block.dropout_mask is not None:
            weights *= block.dropout_mask
        return SoftmaxState(row_max, row_sum, _weighted(weights, block.values))

    def merge(self, left: SoftmaxState, right: SoftmaxState) -> SoftmaxState:
        row_max = torch.maximum(left.row_max, right.row_max)
        left_scale, right_scale = shifted_exp(left.row_max, row_max), shifted_exp(right.row_max, row_max)
        return SoftmaxState(
            row_max,
            left.row_sum * left_scale + right.row_sum * right_scale,
            left.accumulator * left_scale + right.accumulator * right_scale,
        )

    def leaves(self, state: SoftmaxState) -> dict[str, Tensor]:
        return {ROW_MAX.op: state.row_max, ROW_SUM.op: state.row_sum, WEIGHTED.op: state.accumulator}


class WeightedSum(Softmax):
    """With no softmax, a block's scores are its weights. The maximum stays at zero, so that a merge only adds."""

    def partial(self, block: KeyBlock) -> SoftmaxState:
        row_sum = block.scores.sum(-1, keepdim=True)
        weights = block.scores if block.dropout_mask is None else block.scores * block.dropout_mask
        return SoftmaxState(torch.zeros_like(row_sum), row_sum, _weighted(weights, block.values))


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    """The group joins the queries, so that the matmul does not copy the values for each of its heads."""
    return (weights.flatten(2, 3) @ values).unflatten(2, weights.shape[2:4])


SOFTMAX, WEIGHTED_SUM = Softmax(), WeightedSum()
