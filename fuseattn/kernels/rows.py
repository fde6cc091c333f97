"""Assembles a tile of Q, K or V that the site computes. Shared by the portable and Hopper kernels."""

import triton
import triton.language as tl


@triton.jit
def joined(pieces: tl.tuple, like: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`WIDTH` features from `START` on, with zeros past the last piece. `like` has the shape and type of a piece."""
    if like.shape[1] < WIDTH:
        left, right = joined(pieces, like, START, WIDTH // 2), joined(pieces, like, START + WIDTH // 2, WIDTH // 2)
        tile = tl.join(left, right).permute([0, 2, 1]).reshape([like.shape[0], WIDTH])
    elif len(pieces) > START // WIDTH:
        tile = tl.broadcast(pieces[START // WIDTH].to(like.dtype), like)[0]
    else:
        tile = like
    return tile
