"""A program's part of dQ. The gradients of the scores pass through shared memory, and each warpgroup takes half.

They write there in strict turns, so one computes weights while the other has the tensor cores. The first warpgroup is
thus half a step ahead, and multiplies the tiles of its previous step.

`written` is (dK, dV, buffers to store from, the sums, two buffers to exchange, a barrier for each warpgroup).
"""

from ..gluon import barrier, fence_async_shared, gl, jit, mbarrier, tma, tma_add, warpgroup_mma
from ..matmuls import disguised, zeros
from ..pipeline import ROWS


@jit
def await_turn(written: gl.tuple, count: gl.tensor, W: gl.constexpr) -> None:
    mbarrier.wait(written[5].index(1 - W), (count + (W - 1)) & 1)


@jit
def end_turn(written: gl.tuple, W: gl.constexpr) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(written[5].index(W))


@jit
def start_queries(
    k: gl.shared_memory_descriptor, written: gl.tuple, count: gl.tensor, W: gl.constexpr
) -> gl.base_value:
    """Half of the features, or where those are too few, half of the queries."""
    d_dots = written[4].index(disguised((count + (W - 1)) & 1, count))
    if k.shape[1] > ROWS:
        k = k.slice(W * k.shape[1] // 2, k.shape[1] // 2, dim=1)
    else:
        d_dots = d_dots.slice(W * ROWS, ROWS, dim=1)
    return warpgroup_mma(d_dots.permute([1, 0]), k, zeros(k.shape[1]), use_acc=False, is_async=True)


@jit
def block_of(place: gl.tuple, grid: gl.tuple, tiles: gl.constexpr, W: gl.constexpr) -> gl.tensor:
    """The number of the block of the sums that a warpgroup adds to for this step."""
    owner = (place[0] * grid[0] + place[1]) * grid[1] + place[2]
    return (owner * (grid[2] // tiles.step) + place[3] // tiles.step) * 2 + W


@jit
def add_queries(d_q: gl.tensor, written: gl.tuple, block: gl.tensor, tiles: gl.constexpr, W: gl.constexpr) -> None:
    """In the order of the registers, so that each thread gives 16 bytes at once. A block of -1 is dropped."""
    ordered = d_q.reshape([4, 2, 8, d_q.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    if tiles.adds_by_tma:
        buffer = written[2].index(W)
        tma.store_wait(0)
        buffer.store(ordered.reshape([16, 256]))
        fence_async_shared()
        barrier()
        if block >= 0:
            tma_add(written[3], [block * 16, 0], buffer)
    elif block >= 0:
        layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
        size: gl.constexpr = d_q.numel
        amounts = gl.convert_layout(ordered.reshape([size]), layout, assert_trivial=True)
        pointers = written[3] + block.to(gl.int64) * size + gl.arange(0, size, layout)
        code: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11}; // $0 $1 $2 $3"
        gl.inline_asm_elementwise(
            code, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [pointers.to(gl.int64), amounts], gl.int32, False, 4
        )
