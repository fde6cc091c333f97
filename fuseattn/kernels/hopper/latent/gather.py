"""Fills the channels from a paged, sparse or quantized cache. One warpgroup brings K and V's left half, one the right.

Each finds its rows a step ahead, and brings them into the L2 cache, since a channel has room too late to wait for HBM.
"""

from typing import NamedTuple

import triton.language as tl

from ...common.coordinates import KV_LEN, kv_head
from ...common.walk import key_start
from ...portable.decode.stream_k import Segment
from ..primitives.channels import Channel, hand_over
from ..primitives.gluon import aggregate, async_copy, gl, jit
from .state import BY_PANEL, PANEL, Counts, Program

_BY_KEY = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))
_LINE_BITS = gl.constexpr(1024)


@aggregate
class Part:
    """The features of the cache that go through one channel."""

    channel: Channel
    loader: gl.constexpr
    is_values: gl.constexpr
    first: gl.constexpr
    end: gl.constexpr
    size: gl.constexpr  # of all K or all V


class Rows(NamedTuple):
    """Where a tile of K or V lies, as columns over its keys."""

    first_key: gl.tensor
    addresses: gl.tensor
    scales: gl.tuple  # for equal blocks of the features


@jit
def keys_from(first_key: gl.tensor, tiles: gl.constexpr) -> gl.tensor:
    """A column of a tile's keys, in such an order that eight threads hold the four keys that they will fetch."""
    place = gl.arange(0, tiles.keys, gl.SliceLayout(1, _BY_KEY))[:, None]
    return first_key + place // 4 + place % 4 * 16


@jit
def prefetch(
    addresses: gl.tensor, segment: Segment, tiles: gl.constexpr, FIRST: gl.constexpr, END: gl.constexpr
) -> None:
    """These features of each row, into the L2 cache. Each request delays the copies, so none is made twice."""
    line: gl.constexpr = _LINE_BITS // addresses.dtype.element_ty.primitive_bitwidth
    thread = gl.arange(0, 2, gl.SliceLayout(0, _BY_KEY))[None, :]
    place = gl.arange(0, tiles.keys, gl.SliceLayout(1, _BY_KEY))[:, None]
    is_own = (place + segment.first_row // tiles.rows) & 1 == 0 if tiles.shares_prefetches else place >= 0
    for first in gl.static_range(FIRST, END, 2 * line):
        pointers = addresses + (first + thread * (line if first + line < END else 0))
        wanted = is_own & ((thread == 0) | (first + line < END))
        gl.inline_asm_elementwise(
            "@$2 prefetch.global.L2 [$1]; // $0", "=r,l,b", [pointers, wanted], gl.int32, False, 1
        )


@jit
def _keys_of(program: Program, segment: Segment, step: gl.tensor) -> gl.tuple:
    """The first, and a column of all. Steps and keys past the end repeat the last one."""
    tiles: gl.constexpr = program.tiles
    first_key = key_start(gl.minimum(step, segment.end_step - 1), segment.walk, program.batch.schedule, tiles)
    key = keys_from(first_key, tiles)
    return first_key, gl.minimum(key, program.batch.captured[KV_LEN] - 1) if tiles.needs_bounds_check else key


@jit
def _prefetch_lookups(program: Program, segment: Segment, step: gl.tensor, part: Part) -> None:
    """Else the rows of a sparse cache would wait for HBM twice, first for their slots."""
    if part.loader != "tma":
        site: gl.constexpr = program.site
        prefetch_lookups: gl.constexpr = site.prefetch_v_lookups if part.is_values else site.prefetch_k_lookups
        prefetch_lookups(kv_head(segment.at), _keys_of(program, segment, step)[1], program.batch.captured)


@jit
def _find_rows(program: Program, segment: Segment, step: gl.tensor, part: Part) -> Rows:
    site: gl.constexpr = program.site
    at, captured = kv_head(segment.at), program.batch.captured
    first_key, key = _keys_of(program, segment, step)
    if part.loader == "tma":
        rows = Rows(first_key, key, (key,))
    else:
        address_of: gl.constexpr = site.v if part.is_values else site.k
        scales_of: gl.constexpr = site.v_scales if part.is_values else site.k_scales
        ones = gl.full(key.shape, 1.0, gl.float32, _BY_KEY)
        scales = [ones * scale for scale in scales_of(at, key, captured)]
        rows = Rows(first_key, address_of(at, key, 0, captured) + key * 0, scales)
    return rows


@jit
def _addresses(rows: Rows, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    feature = FIRST + gl.arange(0, COUNT, gl.SliceLayout(0, BY_PANEL))[None, :]
    alignment: gl.constexpr = rows.addresses.dtype.element_ty.primitive_bitwidth  # the bytes of eight elements
    return tl.multiple_of(_spread(rows.addresses) + feature, [1, alignment])


@jit
def _spread(column: gl.tensor) -> gl.tensor:
    """From the threads that found a row to those that fetch it, by shuffles. A conversion would take shared memory."""
    source = (column.to(gl.int64) if column.dtype.is_ptr() else column).reshape([16, 4])
    key = gl.arange(0, column.shape[0], gl.SliceLayout(1, BY_PANEL)).reshape([4, 16]).permute([1, 0])
    spread = gl.gather(source, key // 16, 1).permute([1, 0]).reshape(column.shape).to(column.dtype)
    return gl.convert_layout(spread, BY_PANEL, assert_trivial=True)


@jit
def _start_fetching(part: Part, segment: Segment, rows: Rows, count: gl.tensor) -> gl.tuple:
    """Rows of 8 bits go to registers, and are returned panel by panel. Any others go straight to the channel."""
    panels = ()
    if part.loader == "widen":
        for first in gl.static_range(part.first, part.end, PANEL):
            panels += (gl.load(_addresses(rows, first, PANEL)),)
    elif part.loader == "copy":
        addresses = _addresses(rows, part.first, part.end - part.first)
        async_copy.async_copy_global_to_shared(part.channel.tiles(part.channel.await_free(count))[0], addresses)
        async_copy.commit_group()
    else:
        part.channel.fetch(part.channel.await_free(count), kv_head(segment.at), rows.first_key, part.first)
    return panels


@jit
def _finish_fetching(part: Part, rows: Rows, panels: gl.tuple, count: gl.tensor) -> None:
    if part.loader == "widen":
        (tile,) = part.channel.tiles(part.channel.await_free(count))
        for n in gl.static_range(len(panels)):
            scale = _spread(rows.scales[(part.first + n * PANEL) * len(rows.scales) // part.size])
            tile.slice(n * PANEL, PANEL, dim=1).store((panels[n].to(gl.float32) * scale).to(tile.dtype))
    if part.loader == "copy":
        async_copy.wait_group(0)
    if part.loader != "tma":
        hand_over(part.channel.filled.index(part.channel.slot(count)))


@jit
def _parts(program: Program, W: gl.constexpr) -> gl.tuple:
    tiles: gl.constexpr = program.tiles
    half: gl.constexpr = tiles.value_width // 2
    cache = program.cache
    if W:
        parts = (Part(cache.right, tiles.value_loader, True, half, 2 * half, tiles.value_size),)
    else:
        k = Part(cache.k, tiles.key_loader, False, 0, tiles.key_width, tiles.key_size)
        parts = (k, Part(cache.left, tiles.value_loader, True, 0, half, tiles.value_size))
    return parts


@jit
def gather(program: Program, segment: Segment, earlier: Counts, W: gl.constexpr) -> None:
    parts = _parts(program, W)
    if segment.first_step < segment.end_step:
        _prefetch_lookups(program, segment, segment.first_step + 1, parts[-1])
        rows = [_find_rows(program, segment, segment.first_step, part) for part in parts]
        for step in range(segment.first_step, segment.end_step):
            count = earlier.tiles + step - segment.first_step
            _prefetch_lookups(program, segment, step + 2, parts[-1])
            panels = ()
            for n in gl.static_range(len(parts)):
                panels += (_start_fetching(parts[n], segment, rows[n], count),)
            following = [_find_rows(program, segment, step + 1, part) for part in parts]
            for n in gl.static_range(len(parts)):
                if parts[n].loader != "tma":
                    prefetch(following[n].addresses, segment, program.tiles, parts[n].first, parts[n].end)
            for n in gl.static_range(len(parts)):
                _finish_fetching(parts[n], rows[n], panels[n], count)
            rows = following
