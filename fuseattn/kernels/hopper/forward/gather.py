"""Fills the channels of K and V from a paged or quantized cache. The loader is then a whole warpgroup."""

from ..primitives.channels import Channel, hand_over
from ..primitives.gather import KeyTile, Rows, find_rows
from ..primitives.gluon import async_copy, gl, jit, mbarrier
from .state import Loader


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
    values = find_rows(site.v, site.v_scale, v.buffers[0], v_tile, loader.captured, tiles)
    if k_tile is not None:
        keys = find_rows(site.k, site.k_scale, k.buffers[0], k_tile, loader.captured, tiles)
    if tiles.loader == "copy":  # the previous call's copies ran while these rows were found
        _signal_filled(loader, count - 1, True)
    if k_tile is not None:
        _fill(k, count, keys, tiles)
    _fill(v, count - 1, values, tiles)
    if tiles.loader != "copy" or k_tile is None:
        _signal_filled(loader, count, k_tile is not None)
