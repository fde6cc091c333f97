"""Streams a segment's tiles of the cache: by TMA from one warp, or from a paged cache by a whole warpgroup."""

from ...common.coordinates import kv_head
from ...common.walk import key_start
from ...portable.decode.stream_k import Segment
from ..primitives.channels import hand_over
from ..primitives.gather import KeyTile, find_rows
from ..primitives.gluon import async_copy, gl, jit
from .state import Counts, Program


@jit
def _gather(program: Program, tile: KeyTile, count: gl.tensor) -> None:
    site: gl.constexpr = program.site
    cache, captured = program.cache, program.batch.captured
    v_buffers, k_buffers = cache.buffers
    v_rows = find_rows(site.v, site.v_scale, v_buffers, tile, captured, program.tiles)
    k_rows = find_rows(site.k, site.k_scale, k_buffers, tile, captured, program.tiles)
    slot = cache.await_free(count)
    v, k = cache.tiles(slot)
    async_copy.async_copy_global_to_shared(v, v_rows.addresses)
    async_copy.async_copy_global_to_shared(k, k_rows.addresses)
    async_copy.commit_group()
    async_copy.wait_group(0)
    hand_over(cache.filled.index(slot))


@jit
def load(program: Program, segment: Segment, earlier: Counts) -> None:
    for step in range(segment.first_step, segment.end_step):
        first_key = key_start(step, segment.walk, program.batch.schedule, program.tiles)
        count = earlier.tiles + step - segment.first_step
        if program.tiles.loader == "copy":
            _gather(program, KeyTile(segment.at.batch, segment.at.head, first_key), count)
        else:
            program.cache.fetch(program.cache.await_free(count), kv_head(segment.at), first_key, 0)
