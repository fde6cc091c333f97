"""The equations of `ir/reduction.py` and of the backward pass, on JAX arrays in a kernel or outside one."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class State(NamedTuple):
    """Of arrays, or in a kernel of references to them. The fields have the names that a spec reads."""

    row_max: Array
    row_sum: Array
    weighted: Array


class RowStats(NamedTuple):
    """What the backward pass knows of each row."""

    row_max: Array
    factor: Array  # turns exponentials into weights. It is zero in a row that takes no part
    delta: Array


def shifted_exp(scores: Array, row_max: Array) -> Array:
    """`exp(scores - row_max)`, but zero and not NaN in a row whose scores are all -inf."""
    return jnp.exp(scores - jnp.where(row_max == -math.inf, 0.0, row_max))


def merged(parts: State) -> State:
    """Along the first axis."""
    row_max = parts.row_max.max(0)
    scale = shifted_exp(parts.row_max, row_max)
    return State(row_max, (parts.row_sum * scale).sum(0), (parts.weighted * scale).sum(0))


def dropped(weights: Array, dropout_mask: Array | None) -> Array:
    return weights if dropout_mask is None else jnp.where(dropout_mask, weights, 0.0)


def weights_of(scores: Array, rows: RowStats, has_softmax: bool) -> Array:
    if not has_softmax:
        return scores
    factor = jnp.broadcast_to(rows.factor, scores.shape)
    return jnp.where(factor == 0, 0.0, shifted_exp(scores, rows.row_max) * factor)


def score_gradient(
    scores: Array, weights: Array, d_weights: Array, rows: RowStats, derivative: Array, has_softmax: bool
) -> Array:
    """The gradient of a dot product or a load. The scores' `derivative` by it is unspecified where they are -inf."""
    d_scores = (d_weights - rows.delta) * weights if has_softmax else d_weights - rows.delta
    return jnp.where(scores == -math.inf, 0.0, d_scores * derivative)


def precision_of(operand: Array) -> lax.Precision:
    """By default a TPU rounds float32 operands to bfloat16."""
    return lax.Precision.DEFAULT if operand.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
