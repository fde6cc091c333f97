"""A kernel's side of `runtime/barriers.py`, which looks for the comments in this assembly."""

from .gluon import gl, jit, mbarrier

WARPS = gl.constexpr(4)  # in a warpgroup


@jit
def arrive_by_warps(signal: gl.shared_memory_descriptor, pred: gl.tensor) -> None:
    """Counts as `WARPS` arrivals. Each warp vouches for its own accesses alone, and waits for no other."""
    gl.static_assert(gl.num_warps() == WARPS)
    condition = gl.to_tensor(pred).to(gl.int32)
    gl.inline_asm_elementwise("mov.u32 $0, 0; // each warp arrives if $1", "=r,r", [condition], gl.int32, False, 1)
    mbarrier.arrive(signal, count=WARPS, pred=pred)


@jit
def store_without_waiting() -> None:
    """Promises that no warp still uses what the stores from here to the next proxy fence overwrite."""
    gl.inline_asm_elementwise(
        "mov.u32 $0, 0; // stores up to the fence wait for no other warp", "=r", [], gl.int32, False, 1
    )
