"""The weights of a tile and the gradient of its scores, shared by every backward kernel.

`place` is (at, query, key), where the last two broadcast against the tile. `words` are its rows' numbers, as
`rows.py` wrote them.
"""

import triton
import triton.language as tl

from ..helpers import select
from ..softmax import LOG2_E


@triton.jit
def recomputed(
    tile: tl.tuple,
    words: tl.tuple,
    place: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    RAGGED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The weights before any dropout, and the slope of the scores."""
    at, query, key = place
    if MASKED:
        scores, slope = site.masked(tile, at, query, key, captured)
    else:
        scores, slope = site.unmasked(tile, at, query, key, captured)
    scale: tl.constexpr = site.masked_scale if MASKED else site.unmasked_scale
    exponents = ((scores - words[2]) * LOG2_E if scale is None else scores * (scale * LOG2_E)) - words[1]
    if MASKED and RAGGED:
        exponents = select((query < captured[0]) & (key < captured[1]), exponents, float("-inf"))
    return tl.exp2(exponents), slope


@triton.jit
def differentiated(
    weights_and_slope: tl.tuple,
    d_weights: tl.tensor,
    mean: tl.tensor,
    tile: tl.tuple,
    place: tl.tuple,
    captured: tl.tuple,
    site: tl.constexpr,
    RAGGED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The weights of the values, and the gradient of the slope's source, but for the site's constant factor."""
    weights, slope = weights_and_slope
    kept_weights = weights
    if site.drops:
        kept = site.kept(tile, place[0], place[1], place[2], captured)
        kept_weights = select(kept, weights, 0.0)
        gradient = kept_weights * d_weights - weights * mean
    else:
        gradient = weights * (d_weights - mean)
    if site.masked_varies if MASKED else site.unmasked_varies:
        gradient *= slope
        if MASKED and RAGGED:  # past the end, a slope may be infinite
            gradient = tl.where(weights == 0, 0.0, gradient)
    return kept_weights, gradient
