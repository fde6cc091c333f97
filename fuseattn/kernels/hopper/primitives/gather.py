"""Finds the rows of K and V where TMA cannot fetch them: in a paged or quantized cache. It takes a whole warpgroup."""

from typing import NamedTuple

import triton.language as tl

from ...codegen.contract import Head
from ...common.coordinates import KV_LEN
from .gluon import aggregate, gl, jit


class KeyTile(NamedTuple):
    """Where a tile of K or V lies."""

    batch: gl.tensor
    head: gl.tensor
    first_key: gl.tensor


@aggregate
class Rows:
    """The "copy" loader takes the addresses. The "compute" loader stores quantized * scales."""

    addresses: gl.tensor
    quantized: gl.tensor
    scales: gl.tensor


@jit
def head_of_tile(tile: KeyTile) -> Head:
    return Head(tile.batch, tile.head, tile.head * 0)


@jit
def find_rows(
    address_of: gl.constexpr,
    scale_of: gl.constexpr,
    buffers: gl.shared_memory_descriptor,
    tile: KeyTile,
    captured: gl.tuple,
    tiles: gl.constexpr,
) -> Rows:
    """With the site's functions for K or for V. One thread finds a row, and eight fetch it."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    at = head_of_tile(tile)
    key = tile.first_key + gl.arange(0, tiles.keys, gl.BlockedLayout([1], [32], [4], [0]))
    key = gl.minimum(key, captured[KV_LEN] - 1) if tiles.needs_bounds_check else key
    first = gl.convert_layout(address_of(at, key, 0, captured) + key * 0, gl.SliceLayout(1, layout))
    feature = gl.arange(0, buffers.shape[-1], gl.SliceLayout(0, layout))
    alignment: gl.constexpr = 16 if tiles.loader == "copy" else 8
    addresses = tl.multiple_of(first[:, None] + feature[None, :], [1, alignment])
    if tiles.loader == "copy":
        rows = Rows(addresses, None, None)
    else:
        scale = gl.full(key.shape, 1.0, gl.float32, key.type.layout) * scale_of(at, key, captured)
        rows = Rows(addresses, gl.load(addresses), gl.convert_layout(scale, first.type.layout)[:, None])
    return rows
