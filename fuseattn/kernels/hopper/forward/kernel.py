"""Warp-specialised attention on a persistent grid: one warp or warpgroup loads, and two or three warpgroups compute."""

from typing import Any

from ...common.signature import Operand, ScheduleTable
from ..fp8.compute import compute_in_fp8
from ..fp8.scales import Scaling, summing_matrix
from ..primitives.channels import allocate_buffers, allocate_channel, present
from ..primitives.gluon import constexpr_function, fence_async_shared, gl, jit
from ..primitives.mailboxes import allocate_mailboxes
from ..primitives.matmuls import ROWS
from ..primitives.order_plan import Ranking
from ..primitives.shared_code import shared_code_warpgroup, stand_in
from .arguments import Order, ScaleSizes
from .compute import compute
from .loader import load
from .state import Channels, Loader, Outputs, Warpgroup


@constexpr_function
def _vector_type(site: Any, n: int) -> gl.dtype:
    return gl.dtype(site.vector_types[n])


@jit
def _allocate_channels(
    q: gl.tuple, k: gl.tuple, v: gl.tuple, staged: gl.base_value, site: gl.constexpr, tiles: gl.constexpr
) -> Channels:
    warpgroups: gl.constexpr = tiles.warpgroups
    v_rows: gl.constexpr = v[0].block_type.shape[-2]  # in FP8, V is transposed
    q_channel = allocate_channel(q, tiles.q_stages, ROWS, SLOTS_PER_STAGE=warpgroups, ONLY_MATMULS=True)
    k_channel = allocate_channel(k, tiles.stages, tiles.keys, READERS=warpgroups, ONLY_MATMULS=True)
    v_channel = allocate_channel(v, tiles.stages, v_rows, READERS=warpgroups, ONLY_MATMULS=True)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    vectors = ()
    for n in gl.static_range(site.vector_count):
        vectors += (gl.allocate_shared_memory(_vector_type(site, n), [tiles.stages + 1, tiles.keys], plain),)
    staged_channel = None
    if staged is not None:
        staged_channel = allocate_channel((staged,), tiles.staged_stages, ROWS, SLOTS_PER_STAGE=warpgroups)
    return Channels(q_channel, k_channel, v_channel, vectors, staged_channel, allocate_mailboxes(warpgroups))


@jit
def _compute(wg: Warpgroup) -> None:
    if wg.tiles.fp8:
        compute_in_fp8(wg)
    else:
        compute(wg)


@jit
def _compute_for_all(wg: Warpgroup) -> None:
    """The warps of each `stand_in` run this too."""
    tiles: gl.constexpr = wg.tiles
    number = shared_code_warpgroup(tiles.warpgroups, tiles.registers, tiles.loader_registers)
    compute(Warpgroup(wg.channels, wg.outputs, wg.fp8, wg.captured, wg.schedule, wg.site, tiles, number))


@jit
def fuseattn_hopper_prefill(
    q_first: gl.base_value,
    q_rest: gl.base_value,
    k_first: gl.base_value,
    k_rest: gl.base_value,
    v_first: gl.base_value,
    v_rest: gl.base_value,
    out_first: gl.base_value,
    out_rest: gl.base_value,
    copy_first: gl.base_value,
    copy_rest: gl.base_value,
    staged: gl.base_value,
    q_scales: gl.base_value,
    k_scales: gl.base_value,
    v_scales: gl.base_value,
    scale_sizes: gl.tuple,
    row_out: gl.tuple,
    claimed: gl.tensor,
    order: gl.tuple,
    ranking: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """Triton's launcher takes no tuple of descriptors, so each chunk is an argument, and a missing one is None."""
    k = present(k_first, k_rest)
    q = k if site.q_piece else present(q_first, q_rest)  # computed queries need only the layout
    v, out = present(v_first, v_rest), present(out_first, out_rest)
    channels = _allocate_channels(q, k, v, staged, site, tiles)
    targets = (present(out_first, copy_first),)
    if out_rest is not None:
        targets += (present(out_rest, copy_rest),)
    row_out, order, schedule = Operand(*row_out), Order(*order), ScheduleTable(*schedule)
    outputs = Outputs(targets, allocate_buffers(out, tiles.warpgroups, ROWS), row_out)
    fp8 = None
    if tiles.fp8:
        scale_sizes = ScaleSizes(*scale_sizes)
        fp8 = Scaling(q_scales, k_scales, v_scales, scale_sizes, summing_matrix(tiles))
    loader = Loader(channels, claimed, order, Ranking(*ranking), captured, schedule, site, tiles)
    first = Warpgroup(channels, outputs, fp8, captured, schedule, site, tiles, gl.to_tensor(0))
    second = Warpgroup(channels, outputs, fp8, captured, schedule, site, tiles, gl.to_tensor(1))
    registers: gl.constexpr = tiles.registers
    fence_async_shared()
    # The lists give the warps and registers of all partitions but the first, which has the kernel's own four warps.
    if tiles.loader != "tma":  # only the first partition keeps what Triton knows of the pointers' alignment
        gl.warp_specialize(
            [(load, (loader,)), (_compute, (first,)), (_compute, (second,))], [4, 4], [registers, registers]
        )
    elif tiles.fp8:  # shared code would take a register that it lacks, and its items are long
        gl.warp_specialize(
            [(_compute, (first,)), (_compute, (second,)), (load, (loader,))],
            [4, 1],
            [registers, tiles.loader_registers],
        )
    elif tiles.warpgroups == 2:
        gl.warp_specialize(
            [(_compute_for_all, (first,)), (stand_in, ()), (load, (loader,))],
            [4, 1],
            [registers, tiles.loader_registers],
        )
    else:
        gl.warp_specialize(
            [(_compute_for_all, (first,)), (stand_in, ()), (stand_in, ()), (load, (loader,))],
            [4, 4, 1],
            [registers, registers, tiles.loader_registers],
        )
