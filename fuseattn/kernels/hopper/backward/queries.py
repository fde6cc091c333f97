"""A program's part of dQ. The warpgroups swap their tiles of dS through shared memory, and each takes half.

They write in strict turns, so one computes weights while the other has the tensor cores. The first warpgroup is thus
half a step ahead, and multiplies the tiles of its previous step.
"""

from ..gluon import barrier, fence_async_shared, gl, jit, mbarrier, tma, tma_add, warpgroup_mma
from ..matmuls import disguised, zeros
from ..pipeline import ROWS


@jit
def await_turn(written: gl.tuple, count: gl.tensor, W: gl.constexpr) -> None:
    mbarrier.wait(written[5].index(1 - W), (count + (W - 1)) & 1)


@jit
def share(parts: gl.tuple, written: gl.tuple, count: gl.tensor, W: gl.constexpr) -> None:
    await_turn(written, count, W)
    buffer = written[4].index(count & 1).slice(W * ROWS, ROWS)
    for n in gl.static_range(len(parts)):
        buffer.slice(n * parts[n].shape[1], parts[n].shape[1], dim=1).store(parts[n])
    fence_async_shared()
    barrier()
    mbarrier.arrive(written[5].index(W))


@jit
def start_queries(
    k: gl.shared_memory_descriptor, written: gl.tuple, count: gl.tensor, W: gl.constexpr
) -> gl.base_value:
    d_dots = written[4].index(disguised((count + (W - 1)) & 1, count))
    if k.shape[1] > ROWS:
        k = k.slice(W * ROWS, ROWS, dim=1)
    else:
        d_dots = d_dots.slice(W * ROWS, ROWS, dim=1)
    return warpgroup_mma(d_dots.permute([1, 0]), k, zeros(ROWS), use_acc=False, is_async=True)


@jit
def square_of(place: gl.tuple, grid: gl.tuple, tiles: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    """The number of a step's square in the sums."""
    owner = (place[0] * grid[0] + place[1]) * grid[1] + place[2]
    return (owner * (grid[2] // tiles.step) + place[3] // tiles.step) * 2 + W


@jit
def add_queries(d_q: gl.tensor, written: gl.tuple, square: gl.tensor, W: gl.constexpr) -> None:
    """In the order of the registers, so that each thread stores 16 bytes at once. A square of -1 is dropped."""
    buffer = written[2].index(W)
    tma.store_wait(0)
    buffer.store(d_q.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([16, 256]))
    fence_async_shared()
    barrier()
    if square >= 0:
        tma_add(written[3], [square * 16, 0], buffer)
