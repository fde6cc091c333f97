"""The online-softmax step, shared by the portable and Hopper kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts here and not at -inf, so that a tile of -inf needs no special case.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def powers_of_two(exponents: tl.tensor) -> tl.tensor:
    return tl.exp2(exponents)


@triton.jit
def weights_below(scores: tl.tensor, peak: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """exp(score - peak), in one multiply-add and one exponential where the operands' precision allows."""
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    if scale is not None:
        exponents = scores * (scale * LOG2_E) - tl.maximum(peak * LOG2_E, LOWEST)[:, None]
    elif site.half:
        # Beside a huge finite mask, scores are equal or far apart. So the base matters no more, and 2 keeps it exact.
        slope = tl.where(tl.abs(peak) < 2.0**24, LOG2_E, 1.0)
        exponents = tl.fma(scores, slope[:, None], -(peak * slope)[:, None])
    else:
        exponents = (scores - peak[:, None]) * LOG2_E
    return powers_of_two(exponents)


@triton.jit
def softmax_step(scores: tl.tensor, row_max: tl.tensor, site: tl.constexpr, MASKED: tl.constexpr) -> tl.tuple:
    """Returns the weights, the factor for what was summed so far, and the new maximum."""
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    new_max = tl.maximum(row_max, tl.max(scores, 1) if scale is None else tl.max(scores, 1) * scale)
    return weights_below(scores, new_max, site, MASKED), tl.exp2((row_max - new_max) * LOG2_E), new_max


@triton.jit
def true_max(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The row's maximum as torch has it: -inf where every score is, and NaN where one is."""
    return tl.where(row_sum > 0, row_max, tl.where(row_sum == 0, float("-inf"), row_sum))
