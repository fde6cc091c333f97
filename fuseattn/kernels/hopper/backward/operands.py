"""A warpgroup's operands in shared memory, and its matmuls with a step's tiles."""

from ..primitives.gluon import gl, jit, warpgroup_mma
from ..primitives.matmuls import as_operand, opaque_to_compiler, zeros
from .state import Counts, Step, Warpgroup, Work, locate_step


@jit
def await_step(wg: Warpgroup, work: Work, number: gl.tensor, counts: Counts) -> Step:
    """Waits for its Q, dO and `row_stats`."""
    at, first_query = locate_step(work.item, number, wg.schedule, wg.tiles)
    wg.channels.queries.await_filled(counts.queries)
    return Step(at, first_query, counts)


@jit
def k_and_v(wg: Warpgroup, work: Work, count: gl.tensor) -> gl.tuple:
    """Each as a tuple of its chunks, as are Q, dO, dK and dV."""
    return wg.channels.keys.both_tiles(opaque_to_compiler(work.key_slot, count))


@jit
def rows_of_chunks(chunks: gl.tuple, FIRST: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    return [chunk.slice(FIRST, SIZE) for chunk in chunks]


@jit
def q_and_d_out(wg: Warpgroup, count: gl.tensor, FIRST: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """`SIZE` of a step's queries, from the `FIRST` on."""
    queries = wg.channels.queries
    q, d_out = queries.both_tiles(opaque_to_compiler(queries.slot(count), count))
    return rows_of_chunks(q, FIRST, SIZE), rows_of_chunks(d_out, FIRST, SIZE)


@jit
def start_product(k_or_v: gl.tuple, q_or_d_out: gl.tuple) -> gl.base_value:
    """Starts K Q^T, or dP^T = V dO^T, with a matmul for each chunk."""
    total = zeros(q_or_d_out[0].shape[0])
    for n in gl.static_range(len(k_or_v)):
        total = warpgroup_mma(k_or_v[n], q_or_d_out[n].permute([1, 0]), total, use_acc=n > 0, is_async=True)
    return total


@jit
def start_adding(totals: gl.tuple, tile: gl.tensor, q_or_d_out: gl.tuple) -> gl.tuple:
    """Starts dK += dS^T Q, or dV += P^T dO. `tile` must stay in its registers until they end."""
    pending = ()
    for n in gl.static_range(len(totals)):
        pending += (warpgroup_mma(as_operand(tile, totals[n]), q_or_d_out[n], totals[n], is_async=True),)
    return pending
