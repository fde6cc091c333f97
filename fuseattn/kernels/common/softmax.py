"""The online softmax, as a reduction over the keys: `start`, `step`, `merge` and `finish`.

With S the scores of a tile, a step is

    new_max  = max(row_max, rowmax(S))
    P        = exp(S - new_max)
    decay    = exp(row_max - new_max)
    row_sum  = decay * row_sum + rowsum(P)
    weighted = decay * weighted + P V

States i over disjoint sets of keys, as split-K, stream-K and the latent kernel leave them, merge as

    row_max  = max_i row_max_i
    row_sum  = sum_i exp(row_max_i - row_max) * row_sum_i
    weighted = sum_i exp(row_max_i - row_max) * weighted_i

The maximum and the sum stay apart, since beside a mask of `finfo.min` a log-sum-exp would round the sum away.

The attention is `weighted / row_sum`. Any other `row_max` than the true one gives the same quotient, as long as nothing
overflows. The Hopper and Blackwell kernels make use of that, so they call a step's parts themselves.

A site with no softmax gives P itself. Its maximum stays at zero and its decay at one, and the compiler removes both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts here and not at -inf, so that a tile of -inf needs no special case.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    """The state of some rows, after some of their keys."""

    weighted: tl.tensor  # the sum of P V
    row_max: tl.tensor
    row_sum: tl.tensor  # the sum of P


@triton.jit
def powers_of_two(exponents: tl.tensor) -> tl.tensor:
    return tl.exp2(exponents)


@triton.jit
def decay_between(old_max: tl.tensor, new_max: tl.tensor) -> tl.tensor:
    """exp(old_max - new_max)"""
    return tl.exp2((old_max - new_max) * LOG2_E)


@triton.jit
def exponents_below(scores: tl.tensor, row_max: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """log2(P), in one multiply-add where the operands' precision allows."""
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    if scale is not None:
        exponents = scores * (scale * LOG2_E) - tl.maximum(row_max * LOG2_E, LOWEST)[:, None]
    elif site.half:
        # Near a huge finite mask, `row_max * LOG2_E` would round by more than one, or overflow. Scores there are either
        # equal or far apart, so base 2 gives the same weights as base e, and needs no product.
        to_base_2 = tl.where(tl.abs(row_max) < 2.0**24, LOG2_E, 1.0)
        exponents = tl.fma(scores, to_base_2[:, None], -(row_max * to_base_2)[:, None])
    else:
        exponents = (scores - row_max[:, None]) * LOG2_E
    return exponents


@triton.jit
def weights_below(scores: tl.tensor, row_max: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """P = exp(scores * scale - row_max)"""
    return powers_of_two(exponents_below(scores, row_max, site, MASKED))


@triton.jit
def maximum_with(scores: tl.tensor, row_max: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    return tl.maximum(row_max, tl.max(scores, 1) if scale is None else tl.max(scores, 1) * scale)


@triton.jit
def weigh(scores: tl.tensor, row_max: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Returns P, the decay and the new maximum."""
    if site.has_softmax:
        new_max = maximum_with(scores, row_max, site, MASKED)
        weights, decay = weights_below(scores, new_max, site, MASKED), decay_between(row_max, new_max)
    else:
        new_max = tl.where(True, 0.0, row_max)  # zeros in its layout, which Triton and Gluon would spell differently
        weights, decay = scores, new_max + 1.0
    return weights, decay, new_max


@triton.jit
def start(zero_tile: tl.tensor, zero_rows: tl.tensor) -> Softmax:
    """The state before any key. The zeros give its shapes and layouts."""
    return Softmax(zero_tile, zero_rows + LOWEST, zero_rows)


@triton.jit
def step(state: Softmax, scores: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Returns P, the decay, and the state but for `weighted`, which the kernel updates with a matmul of its own."""
    weights, decay, row_max = weigh(scores, state.row_max, site, MASKED)
    return weights, decay, Softmax(state.weighted, row_max, state.row_sum * decay + tl.sum(weights, 1))


@triton.jit
def with_weighted(state: Softmax, weighted: tl.tensor) -> Softmax:
    return Softmax(weighted, state.row_max, state.row_sum)


@triton.jit
def as_columns(state: Softmax) -> Softmax:
    """With statistics that broadcast against `weighted`."""
    return Softmax(state.weighted, state.row_max[:, None], state.row_sum[:, None])


@triton.jit
def merge_pairs(left: Softmax, right: Softmax) -> Softmax:
    """Element by element."""
    row_max = tl.maximum(left.row_max, right.row_max)
    left_decay, right_decay = decay_between(left.row_max, row_max), decay_between(right.row_max, row_max)
    weighted = left.weighted * left_decay + right.weighted * right_decay
    return Softmax(weighted, row_max, left.row_sum * left_decay + right.row_sum * right_decay)


@triton.jit
def merge(parts: Softmax, earlier: Softmax) -> Softmax:
    """One row's state from its partial ones: `parts`, stacked along the first axis, and `earlier` or None."""
    row_max = tl.max(parts.row_max, 0, keep_dims=True)
    decay = decay_between(parts.row_max, row_max)
    weighted = tl.sum(parts.weighted * decay, 0, keep_dims=True)
    row_sum = tl.sum(parts.row_sum * decay, 0, keep_dims=True)
    merged = Softmax(weighted, row_max, row_sum)
    return merged if earlier is None else merge_pairs(earlier, merged)


@triton.jit
def finish(state: Softmax) -> Softmax:
    """The state that a site's outputs take. Its maximum is torch's: -inf where every score is, and NaN where one is."""
    row_sum = state.row_sum
    row_max = tl.where(row_sum > 0, state.row_max, tl.where(row_sum == 0, float("-inf"), row_sum))
    return Softmax(state.weighted, row_max, row_sum)
