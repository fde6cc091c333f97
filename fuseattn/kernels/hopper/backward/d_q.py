"""An item's part of dQ = dS K. dS passes through the `Exchange`, and each warpgroup computes half of the product.

In its turn, warpgroup 1 finds this step's dS complete. Warpgroup 0 is half a step ahead, so it multiplies the dS of
the previous step, and has one product left over when the item ends.

The products are added to `dq_accum`, whose blocks hold them in the order of the registers.
"""

from ..primitives.gluon import barrier, fence_async_shared, gl, jit, tma, tma_add, warpgroup_mma
from ..primitives.matmuls import ROWS, opaque_to_compiler, zeros
from .operands import k_and_v
from .state import Step, Warpgroup, Work


@jit
def start_d_q(wg: Warpgroup, work: Work, count: gl.tensor) -> gl.base_value:
    """Half of the features, or where those are too few, half of the queries."""
    k, _ = k_and_v(wg, work, count)
    d_scores = wg.exchange.buffers.index(opaque_to_compiler((count + (wg.number - 1)) & 1, count))
    if k.shape[1] > ROWS:
        k = k.slice(wg.number * k.shape[1] // 2, k.shape[1] // 2, dim=1)
    else:
        d_scores = d_scores.slice(wg.number * ROWS, ROWS, dim=1)
    return warpgroup_mma(d_scores.permute([1, 0]), k, zeros(k.shape[1]), use_acc=False, is_async=True)


@jit
def block_of(wg: Warpgroup, step: Step) -> gl.tensor:
    """The block of `dq_accum` for the warpgroup's half of this step."""
    owner = (step.at.batch * wg.grid.heads + step.at.head) * wg.grid.groups + step.at.group
    return (owner * (wg.grid.padded_queries // wg.tiles.step) + step.first_query // wg.tiles.step) * 2 + wg.number


@jit
def add_d_q(wg: Warpgroup, d_q: gl.tensor, block: gl.tensor) -> None:
    """In this order, each thread gives 16 bytes at once. A block of -1 is dropped."""
    ordered = d_q.reshape([4, 2, 8, d_q.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    if wg.tiles.adds_by_tma:
        buffer = wg.outputs.buffers.index(wg.number)
        tma.store_wait(0)
        buffer.store(ordered.reshape([16, 256]))
        fence_async_shared()
        barrier()
        if block >= 0:
            tma_add(wg.outputs.dq_accum, [block * 16, 0], buffer)
    elif block >= 0:
        layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
        size: gl.constexpr = d_q.numel
        amounts = gl.convert_layout(ordered.reshape([size]), layout, assert_trivial=True)
        pointers = wg.outputs.dq_accum + block.to(gl.int64) * size + gl.arange(0, size, layout)
        code: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11}; // $0 $1 $2 $3"
        gl.inline_asm_elementwise(
            code, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [pointers.to(gl.int64), amounts], gl.int32, False, 4
        )
