"""Warp-specialised gradients on a persistent grid: one warp loads, and two warpgroups compute."""

import triton
import triton.language as tl

from ...backward.rows import vector_word
from ...portable import rows_of
from ..gluon import fence_async_shared, gl, jit
from ..pipeline import ROWS, barriers, channel, mailboxes
from .compute import compute
from .loader import load


@jit
def fuseattn_hopper_backward(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    words: gl.base_value,
    staged: gl.base_value,
    sums: gl.base_value,
    d_k: gl.base_value,
    d_v: gl.base_value,
    claimed: gl.tensor,
    grid: gl.tuple,
    order: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """The tensors are TMA descriptors. `sums` is None where dQ is not added here, and `staged` where nothing is."""
    key_ring = channel((k, v), tiles.key_stages, tiles.owned, 2)
    step_ring = channel((q, d_out), tiles.stages, tiles.step, 2)
    count: gl.constexpr = tiles.stages * vector_word(site, site.query_vector_count)
    rings = (key_ring, step_ring, gl.allocate_shared_memory(gl.float32, [count, tiles.step], words.layout))
    read = (q, k, v, d_out, words)
    if staged is not None:
        read += (staged,)
        rings += (channel((staged,), tiles.staged_stages * 2, tiles.step, 1),)
    staging = gl.allocate_shared_memory(
        gl.float32, [2, 16 if tiles.adds_by_tma else 8, 256], gl.NVMMASharedLayout(0, 32, 2)
    )
    written = (d_k, d_v, staging)
    if sums is not None or tiles.owned == ROWS:
        exchanged = gl.allocate_shared_memory(q.dtype, [2, tiles.owned, tiles.step], gl.NVMMASharedLayout(128, 16, 2))
        written += (claimed if sums is None else sums, exchanged, barriers(2, 1))
    mail = mailboxes(1)
    computing = (rings, mail, written, grid)
    fence_async_shared()
    gl.warp_specialize(
        [
            (compute, (computing, captured, schedule, site, tiles, 0)),
            (compute, (computing, captured, schedule, site, tiles, 1)),
            (load, ((read, rings, mail, claimed, grid, order), captured, schedule, site, tiles)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit
def fuseattn_backward_narrow(
    sums: tl.tensor, d_q: tl.tuple, grid: tl.tuple, shape: tl.tuple, factor: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Turns the sums into dQ. They lie in squares of 64, each in the order of a warpgroup's registers."""
    heads, groups, padded, _ = grid
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the last heads are still in the L2 cache
    row = block // (WIDTH // 64)
    owner = row // (padded // 64)
    at = (owner // groups // heads, owner // groups % heads, owner % groups)
    square = tl.load(sums + block.to(tl.int64) * 4096 + tl.arange(0, 4096)) * factor
    square = (
        square.to(d_q[0].dtype.element_ty).reshape([8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([64, 64])
    )
    query = row % (padded // 64) * 64 + tl.arange(0, 64)[:, None]
    feature = block % (WIDTH // 64) * 64 + tl.arange(0, 64)[None, :]
    tl.store(rows_of(d_q, at, query, feature), square, (query < shape[0]) & (feature < shape[1]))
