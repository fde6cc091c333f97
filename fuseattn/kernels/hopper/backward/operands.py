"""A warpgroup's operands in shared memory, and the matmul of an item's tile with a step's."""

from ..primitives.gluon import gl, jit, warpgroup_mma
from ..primitives.matmuls import opaque_to_compiler, zeros
from .state import Counts, Step, Warpgroup, Work, locate_step


@jit
def await_step(wg: Warpgroup, work: Work, number: gl.tensor, counts: Counts) -> Step:
    """Waits for its Q, dO and `row_stats`."""
    at, first_query = locate_step(work.item, number, wg.schedule, wg.tiles)
    wg.channels.queries.await_filled(counts.queries)
    return Step(at, first_query, counts)


@jit
def k_and_v(wg: Warpgroup, work: Work, count: gl.tensor) -> gl.tuple:
    return wg.channels.keys.tiles(opaque_to_compiler(work.key_slot, count))


@jit
def q_and_d_out(wg: Warpgroup, count: gl.tensor, FIRST: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """`SIZE` of a step's queries, from the `FIRST` on."""
    queries = wg.channels.queries
    return [tile.slice(FIRST, SIZE) for tile in queries.tiles(opaque_to_compiler(queries.slot(count), count))]


@jit
def start_product(k_or_v: gl.shared_memory_descriptor, q_or_d_out: gl.shared_memory_descriptor) -> gl.base_value:
    """Starts K Q^T, or dP^T = V dO^T."""
    return warpgroup_mma(k_or_v, q_or_d_out.permute([1, 0]), zeros(q_or_d_out.shape[0]), use_acc=False, is_async=True)
