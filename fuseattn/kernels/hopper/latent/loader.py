"""Streams a segment's tiles where TMA can fetch both K and V."""

from ...common.coordinates import KV_LEN, kv_head, rows_of
from ...common.walk import key_start
from ...portable.decode.stream_k import Segment
from ..primitives.gluon import gl, jit
from .gather import keys_from, prefetch
from .state import Counts, Program


@jit
def load(program: Program, segment: Segment, earlier: Counts) -> None:
    tiles: gl.constexpr = program.tiles
    cache, at = program.cache, kv_head(segment.at)
    for step in range(segment.first_step, segment.end_step):
        first_key = key_start(step, segment.walk, program.batch.schedule, tiles)
        count = earlier.tiles + step - segment.first_step
        cache.k.fetch(cache.k.await_free(count), at, first_key, 0)
        cache.left.fetch(cache.left.await_free(count), at, first_key, 0)
        # The right half has room too late to wait for HBM.
        key = gl.minimum(keys_from(first_key, tiles), program.batch.captured[KV_LEN] - 1)
        prefetch(rows_of(program.v, at, key, key * 0), segment, tiles, tiles.value_width // 2, tiles.value_size)
        cache.right.fetch(cache.right.await_free(count), at, first_key, tiles.value_width // 2)
