"""Loads a tile of Q, K or V, or assembles one that the site computes."""

import triton
import triton.language as tl

from ..codegen.contract import Head


@triton.jit
def load_rows(pointers: tl.tensor, valid: tl.tensor, SIZE: tl.constexpr, GUARD: tl.constexpr) -> tl.tensor:
    """With zeros past the first `SIZE` features and, under `GUARD`, in the rows that are not `valid`."""
    in_head = tl.arange(0, pointers.shape[1])[None, :] < SIZE
    if GUARD:
        tile = tl.load(pointers, valid[:, None] & in_head, 0.0)
    elif pointers.shape[1] != SIZE:
        tile = tl.load(pointers, in_head, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def concatenated(pieces: tl.tuple, example: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`WIDTH` features from `START` on, with zeros past the last piece. `example` is a piece of zeros."""
    if example.shape[1] < WIDTH:
        left = concatenated(pieces, example, START, WIDTH // 2)
        right = concatenated(pieces, example, START + WIDTH // 2, WIDTH // 2)
        tile = tl.join(left, right).permute([0, 2, 1]).reshape([example.shape[0], WIDTH])
    elif len(pieces) > START // WIDTH:
        tile, _ = tl.broadcast(pieces[START // WIDTH].to(example.dtype), example)
    else:
        tile = example
    return tile


@triton.jit
def computed_rows(
    function: tl.constexpr,
    at: Head,
    row: tl.tensor,
    captured: tl.tuple,
    dtype: tl.constexpr,
    PIECE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """From a generated function that gives each row in pieces of `PIECE` features, such as a rotary's two halves."""
    pieces = function(at, row[:, None], tl.arange(0, PIECE)[None, :], captured)
    return concatenated(pieces, tl.zeros([row.shape[0], PIECE], dtype), 0, WIDTH)
