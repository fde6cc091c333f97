"""Latent attention, whose keys begin with its values, on 64 rows of packed heads and a part of the keys.

Each tile of the cache is loaded once. The leading warpgroup computes the weights and passes them to the following one,
and each sums half of the values' features. The keys are divided and merged as in the portable decode.
"""

import triton.language as tl

from ...common.signature import Operand, ScheduleTable
from ...portable.decode.arguments import DecodeGrid, Partial
from ...portable.decode.kernel import Results
from ...portable.decode.stream_k import Batch, Share, segment_of, share_of
from ..primitives.channels import allocate_barriers, allocate_channel
from ..primitives.gluon import fence_async_shared, gl, jit
from ..primitives.matmuls import ROWS
from .compute import follow, lead
from .gather import gather
from .loader import load
from .state import Cache, Counts, Exchange, Program, Queries


@jit
def _each_segment(program: Program, ROLE: gl.constexpr) -> None:
    """Every partition finds the segments for itself, so none has to be told them."""
    share = program.share
    offset, count = share.offset, share.first_sequence * 0
    for n in tl.range(share.end_sequence - share.first_sequence, disable_licm=True):
        sequence = share.first_sequence + n
        segment, offset = segment_of(sequence, offset, share, program.batch, program.site, program.tiles)
        earlier = Counts(tiles=count, messages=count + n)
        if ROLE == "lead":
            lead(program, segment, earlier)
        elif ROLE == "follow":
            follow(program, segment, earlier)
        elif ROLE == "load":
            load(program, segment, earlier)
        else:
            gather(program, segment, earlier, 0 if ROLE == "gather left" else 1)
        count += segment.end_step - segment.first_step


@jit
def fuseattn_hopper_latent(
    q: gl.tuple,
    v: gl.tuple,
    k_tiles: gl.base_value,
    half_v_tiles: gl.base_value,
    pieces: gl.tensor,
    out: gl.tuple,
    row_out: gl.tuple,
    partial: gl.tuple,
    grid: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """It takes the arguments of the portable decode kernel, but TMA descriptors for K and for half of V too.

    Given a number of `pieces`, the programs are fewer than those, and take them in turn.
    """
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    queries = Queries(
        k=gl.allocate_shared_memory(k_tiles.dtype, [ROWS, tiles.key_width], swizzled),
        left=gl.allocate_shared_memory(k_tiles.dtype, [ROWS, tiles.value_width // 2], swizzled),
        right=gl.allocate_shared_memory(k_tiles.dtype, [ROWS, tiles.value_width // 2], swizzled),
    )
    cache = Cache(
        k=allocate_channel((k_tiles,), tiles.stages, tiles.keys, ONLY_MATMULS=True),
        left=allocate_channel((half_v_tiles,), tiles.stages, tiles.keys, ONLY_MATMULS=True),
        right=allocate_channel((half_v_tiles,), tiles.stages, tiles.keys, ONLY_MATMULS=True),
    )
    exchange = Exchange(
        weights=gl.allocate_shared_memory(k_tiles.dtype, [ROWS, tiles.keys], swizzled),
        rows=gl.allocate_shared_memory(gl.float32, [2, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers=allocate_barriers(2, 1),
    )
    q, v, grid = Operand(*q), Operand(*v), DecodeGrid(*grid)
    batch = Batch(grid, captured, ScheduleTable(*schedule))
    sequences = gl.arange(0, max(tiles.stream_k_sequences, 1), gl.BlockedLayout([1], [32], [4], [0]))
    share = share_of(sequences, batch, site, tiles)
    if pieces is not None:
        share = Share(share.first_sequence, gl.cdiv(pieces - gl.program_id(0), gl.num_programs(0)), *share[2:])
    results = Results(Operand(*out), Operand(*row_out), Partial(*partial), grid)
    program = Program(q, v, queries, cache, exchange, results, share, batch, site, tiles)
    fence_async_shared()
    if tiles.gathers:
        gl.warp_specialize(
            [
                (_each_segment, (program, "lead")),
                (_each_segment, (program, "follow")),
                (_each_segment, (program, "gather left")),
                (_each_segment, (program, "gather right")),
            ],
            [4, 4, 4],
            tiles.registers,
        )
    else:
        gl.warp_specialize(
            [
                (_each_segment, (program, "lead")),
                (_each_segment, (program, "follow")),
                (_each_segment, (program, "load")),
            ],
            [4, 4],
            tiles.registers,
        )
