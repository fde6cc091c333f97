"""Warp-specialised gradients on a persistent grid: one warp loads, and two warpgroups compute."""

from ...backward.arguments import RowGrid
from ...backward.row_stats import fetched_words
from ...common.signature import ScheduleTable
from ..primitives.channels import allocate_barriers, allocate_channel, present
from ..primitives.gluon import fence_async_shared, gl, jit
from ..primitives.mailboxes import allocate_mailboxes
from ..primitives.matmuls import ROWS
from ..primitives.order_plan import Ranking
from .arguments import Order
from .compute import compute
from .loader import load
from .state import Channels, Exchange, Loader, Outputs, Warpgroup


@jit
def fuseattn_hopper_backward(
    q_first: gl.base_value,
    q_rest: gl.base_value,
    k_first: gl.base_value,
    k_rest: gl.base_value,
    v_first: gl.base_value,
    v_rest: gl.base_value,
    d_out_first: gl.base_value,
    d_out_rest: gl.base_value,
    row_stats: gl.base_value,
    staged: gl.base_value,
    d_q: gl.base_value,
    d_k: gl.base_value,
    d_v: gl.base_value,
    dq_carried: gl.tensor,
    counters: gl.tensor,
    row_stats_pointer: gl.tensor,
    grid: gl.tuple,
    order: gl.tuple,
    ranking: gl.tuple,
    captured: gl.tuple,
    schedule: gl.tuple,
    site: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """The tensors up to `d_v` are TMA descriptors, and `row_stats_pointer` points to the same memory as `row_stats`.

    `d_q` and `dq_carried` are as `Outputs` has them, and `staged` is None where nothing is staged.
    """
    q, d_out = present(q_first, q_rest), present(d_out_first, d_out_rest)
    k, v = present(k_first, k_rest), present(v_first, v_rest)
    keys = allocate_channel(k, tiles.key_stages, tiles.owned, READERS=2, ONLY_MATMULS=True, second=v)
    queries = allocate_channel(q, tiles.stages, tiles.step, READERS=2, second=d_out)  # threads read the `row_stats`
    stats = gl.allocate_shared_memory(gl.float32, [tiles.stages * fetched_words(site), tiles.step], row_stats.layout)
    staged_channel = None
    if staged is not None:
        staged_channel = allocate_channel((staged,), tiles.staged_stages, tiles.step, SLOTS_PER_STAGE=2)
    buffers = gl.allocate_shared_memory(gl.float32, [2, tiles.store_bytes // 16, 256], gl.NVMMASharedLayout(0, 32, 2))
    outputs, exchange = Outputs(d_k, d_v, d_q, dq_carried, buffers), None
    if tiles.computes_d_q or tiles.owned == ROWS:
        shared = gl.allocate_shared_memory(keys.dtype, [2, tiles.owned, tiles.step], gl.NVMMASharedLayout(128, 16, 2))
        exchange = Exchange(shared, allocate_barriers(2, 1))
    channels = Channels(keys, queries, stats, staged_channel, allocate_mailboxes(1))
    grid, schedule = RowGrid(*grid), ScheduleTable(*schedule)
    first = Warpgroup(channels, outputs, exchange, grid, row_stats_pointer, captured, schedule, site, tiles, 0)
    second = Warpgroup(channels, outputs, exchange, grid, row_stats_pointer, captured, schedule, site, tiles, 1)
    loader = Loader(
        channels, row_stats, counters, grid, Order(*order), Ranking(*ranking), captured, schedule, site, tiles
    )
    fence_async_shared()
    gl.warp_specialize([(compute, (first,)), (compute, (second,)), (load, (loader,))], [4, 1], [240, 24])
