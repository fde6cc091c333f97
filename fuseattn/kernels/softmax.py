"""The online-softmax step, shared by the portable and Hopper kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts here and not at -inf, so that a tile of -inf needs no special case.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def softmax_step(
    tile: tl.tuple,
    row_max: tl.tensor,
    at: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    captured: tl.tuple,
    site: tl.constexpr,
    tiles: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Returns the weights, the factor for what was summed so far, and the new maximum.

    `tile` holds the dot products, and then the matching tile of the staged bias or mask, if there is one.
    """
    if MASKED:
        scores = site.masked(tile, at, query[:, None], key[None, :], captured)
        if tiles.ragged:
            scores = tl.where(key[None, :] < captured[1], scores, float("-inf"))
        scale: tl.constexpr = site.masked_scale
    else:
        scores = site.unmasked(tile, at, query[:, None], key[None, :], captured)
        scale: tl.constexpr = site.unmasked_scale
    if scale is None:
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2((scores - new_max[:, None]) * LOG2_E)
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * (scale * LOG2_E) - tl.maximum(new_max * LOG2_E, LOWEST)[:, None])
    return weights, tl.exp2((row_max - new_max) * LOG2_E), new_max


@triton.jit
def true_max(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The row's maximum as torch has it: -inf where every score is, and NaN where one is."""
    return tl.where(row_sum > 0, row_max, tl.where(row_sum == 0, float("-inf"), row_sum))
