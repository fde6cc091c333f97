"""The online-softmax step, shared by the portable and Hopper kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts here and not at -inf, so that a tile of -inf needs no special case.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.constexpr_function
def _poly_code(n):
    code = "{ .reg .f32 x, r, f, p; .reg .b32 a, b;"
    code += f"max.f32 x, ${n}, 0fC2FE0000; add.rm.f32 r, x, 0f4B400000; sub.f32 f, r, 0f4B400000; sub.f32 f, x, f;"
    code += "fma.rn.f32 p, f, 0.077119089663028717, 0.227564394474029541; fma.rn.f32 p, p, f, 0.695146143436431885; fma.rn.f32 p, p, f, 1.0;"
    code += "mov.b32 a, r; mov.b32 b, p; shl.b32 a, a, 23; add.s32 a, a, b; mov.b32 $0, a; }"
    return code + "".join(f"ex2.approx.ftz.f32 ${i}, ${n + i};" for i in range(1, n))


@triton.constexpr_function
def _poly_constraints(n):
    return ",".join(["=&f"] * n + ["f"] * n)


@triton.jit
def _exp2(x, POLY: tl.constexpr):
    if POLY:
        y = tl.inline_asm_elementwise(_poly_code(POLY), _poly_constraints(POLY), [x], tl.float32, True, POLY)
    else:
        y = tl.exp2(x)
    return y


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
    STALE: tl.constexpr = False,
    POLY: tl.constexpr = 0,
) -> tl.tuple:
    """Returns the weights, the factor for what was summed so far, and the new maximum.

    `tile` holds the dot products, and then any key vectors and the tile of a bias or mask that the kernel staged.
    """
    if MASKED:
        scores = site.masked(tile, at, query[:, None], key[None, :], captured)
        if tiles.ragged:
            scores = tl.where(key[None, :] < captured[1], scores, float("-inf"))
        scale: tl.constexpr = site.masked_scale
    else:
        scores = site.unmasked(tile, at, query[:, None], key[None, :], captured)
        scale: tl.constexpr = site.unmasked_scale
    if scale is not None:
        new_max = row_max if STALE else tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = _exp2(scores * (scale * LOG2_E) - tl.maximum(new_max * LOG2_E, LOWEST)[:, None], POLY)
    elif site.half:
        # Beside a huge finite mask, scores are equal or far apart. So the base matters no more, and 1 keeps it exact.
        new_max = row_max if STALE else tl.maximum(row_max, tl.max(scores, 1))
        slope = tl.where(tl.abs(new_max) < 2.0**24, LOG2_E, 1.0)
        weights = _exp2(tl.fma(scores, slope[:, None], -(new_max * slope)[:, None]), POLY)
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2((scores - new_max[:, None]) * LOG2_E)
    return weights, tl.exp2((row_max - new_max) * LOG2_E), new_max


@triton.jit
def true_max(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The row's maximum as torch has it: -inf where every score is, and NaN where one is."""
    return tl.where(row_sum > 0, row_max, tl.where(row_sum == 0, float("-inf"), row_sum))
