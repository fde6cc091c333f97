"""Fills the channels of K and V from a paged or quantized cache. The loader is then a whole warpgroup."""

from typing import NamedTuple

import triton.language as tl

from ...codegen.contract import Head
from ...common.coordinates import KV_LEN
from ..primitives.channels import Channel, hand_over
from ..primitives.gluon import aggregate, async_copy, gl, jit, mbarrier
from .state import Loader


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
def _find_rows(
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


@jit
def _fill(channel: Channel, count: gl.tensor, rows: Rows, tiles: gl.constexpr) -> None:
    slot = channel.slot(count)
    mbarrier.wait(channel.free.index(slot), channel.phase(count) ^ 1, count >= 0)
    (buffer,) = channel.tiles(slot)
    if tiles.loader == "copy":
        async_copy.async_copy_global_to_shared(buffer, rows.addresses)
    else:
        buffer.store((rows.quantized.to(gl.float32) * rows.scales).to(buffer.dtype))


@jit
def _signal_filled(loader: Loader, count: gl.tensor, WITH_KEYS: gl.constexpr) -> None:
    """For this tile of K and the previous one of V, where they exist."""
    k, v = loader.channels.k, loader.channels.v
    if loader.tiles.loader == "copy":
        async_copy.commit_group()
        async_copy.wait_group(0)
    if WITH_KEYS:
        hand_over(k.filled.index(k.slot(count)), pred=count >= 0)
    hand_over(v.filled.index(v.slot(count - 1)), pred=count > 0)


@jit
def gather(loader: Loader, count: gl.tensor, v_tile: KeyTile, k_tile: KeyTile) -> None:
    """Tile `count` of K, unless that is None, and tile `count - 1` of V. Taken together, their latencies overlap.

    Before the first K there is no V. What stands in for it goes to a slot that is free, and is never signalled.
    """
    site: gl.constexpr = loader.site
    tiles: gl.constexpr = loader.tiles
    k, v = loader.channels.k, loader.channels.v
    values = _find_rows(site.v, site.v_scale, v.buffers[0], v_tile, loader.captured, tiles)
    if k_tile is not None:
        keys = _find_rows(site.k, site.k_scale, k.buffers[0], k_tile, loader.captured, tiles)
    if tiles.loader == "copy":  # the previous call's copies ran while these rows were found
        _signal_filled(loader, count - 1, True)
    if k_tile is not None:
        _fill(k, count, keys, tiles)
    _fill(v, count - 1, values, tiles)
    if tiles.loader != "copy" or k_tile is None:
        _signal_filled(loader, count, k_tile is not None)
