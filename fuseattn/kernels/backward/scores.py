"""The elementwise part of a backward step, which every backward kernel shares. In FlashAttention's notation:

    S  = score(Q K^T)       P  = exp(S - lse)
    dP = dO V^T             dS = P * (dP - delta) * score'
    dV = P^T dO             dK = dS^T Q             dQ = dS K

So dS stands for the gradient of the dot products, or of a learned load. The constant part of score' is `site.factor`,
which a kernel applies to its sums at the end. With dropout, P is masked where it meets dP and dO.

With no softmax, P = S and dS = (dP - delta) * score', where -delta is the gradient of the row's sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..codegen.contract import Head, ScoreInputs
from ..codegen.helpers import select
from ..common.coordinates import KV_LEN, Q_LEN
from ..common.softmax import LOG2_E
from .row_stats import RowStats


class Indices(NamedTuple):
    """Where a tile of scores lies. The last two broadcast against it, so it may be S or its transpose."""

    at: Head
    query: tl.tensor
    key: tl.tensor


@triton.jit
def _exponents(scores: tl.tensor, stats: RowStats, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    if scale is None:
        exponents = (scores - stats.origin) * LOG2_E - stats.lse
    elif MASKED and stats.origin is not None:
        exponents = tl.fma(scores, scale, -stats.origin) * LOG2_E - stats.lse
    else:  # one multiply-add, which leaves no room for an origin
        exponents = scores * (scale * LOG2_E) - stats.lse
    return exponents


@triton.jit
def recompute_weights(
    tile: ScoreInputs,
    stats: RowStats,
    indices: Indices,
    captured: tl.tuple,
    site: tl.constexpr,
    BOUNDS_CHECK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Returns P before any dropout, and score'."""
    scores, derivative = recompute_scores(tile, indices, captured, site, MASKED)
    return weights_from(scores, derivative, stats, indices, captured, site, BOUNDS_CHECK, MASKED)


@triton.jit
def recompute_scores(
    tile: ScoreInputs, indices: Indices, captured: tl.tuple, site: tl.constexpr, MASKED: tl.constexpr
) -> tl.tuple:
    at, query, key = indices
    if MASKED:
        scores, derivative = site.masked(tile, at, query, key, captured)
    else:
        scores, derivative = site.unmasked(tile, at, query, key, captured)
    return scores, derivative


@triton.jit
def weights_from(
    scores: tl.tensor,
    derivative: tl.tensor,
    stats: RowStats,
    indices: Indices,
    captured: tl.tuple,
    site: tl.constexpr,
    BOUNDS_CHECK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    _, query, key = indices
    exists = (query < captured[Q_LEN]) & (key < captured[KV_LEN])
    if site.has_softmax:
        exponents = _exponents(scores, stats, site, MASKED)
        weights = tl.exp2(select(exists, exponents, float("-inf")) if MASKED and BOUNDS_CHECK else exponents)
    elif MASKED and BOUNDS_CHECK:
        weights, derivative = select(exists, scores, 0.0), tl.where(exists, derivative, 0.0)
    else:
        weights = scores
    return weights, derivative


@triton.jit
def score_gradients(
    weights: tl.tensor,
    derivative: tl.tensor,
    d_weights: tl.tensor,
    delta: tl.tensor,
    tile: ScoreInputs,
    indices: Indices,
    captured: tl.tuple,
    site: tl.constexpr,
    BOUNDS_CHECK: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Returns P after dropout, and dS. Only a Hopper kernel's dropout reads `tile`."""
    after_dropout = weights
    if site.has_dropout:
        dropout_mask = site.dropout_mask(tile, indices.at, indices.query, indices.key, captured)
        after_dropout = select(dropout_mask, weights, 0.0)
    if not site.has_softmax:
        d_scores = ((select(dropout_mask, d_weights, 0.0) if site.has_dropout else d_weights) - delta) * derivative
    elif site.has_dropout:
        d_scores = after_dropout * d_weights - weights * delta
    else:
        d_scores = weights * (d_weights - delta)
    if site.has_softmax and (site.masked_derivative_varies if MASKED else site.unmasked_derivative_varies):
        d_scores *= derivative
        if MASKED and BOUNDS_CHECK:  # past the end, a derivative may be infinite
            d_scores = tl.where(weights == 0, 0.0, d_scores)
    return after_dropout, d_scores
