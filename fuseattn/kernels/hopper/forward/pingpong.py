"""The ping-pong barriers, which make the warpgroups start their matmuls in turn.

One warpgroup then has the tensor cores while the others compute their softmax. Warpgroup w waits at named barrier
8 + w, at which the one before it arrives. Triton's own named barriers have lower numbers.
"""

from ..primitives.gluon import gl, jit
from .state import Warpgroup


@jit
def await_pingpong_barrier(wg: Warpgroup) -> None:
    if wg.tiles.pingpong:
        gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,r", [8 + wg.number], gl.int32, False, 1)


@jit
def signal_pingpong_barrier(wg: Warpgroup) -> None:
    """Lets the next warpgroup start."""
    if wg.tiles.pingpong:
        following = gl.where(wg.number == wg.tiles.warpgroups - 1, 0, wg.number + 1)
        gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,r", [8 + following], gl.int32, False, 1)


@jit
def start_pingpong(wg: Warpgroup) -> None:
    """Gives warpgroup zero the first turn."""
    if wg.number == wg.tiles.warpgroups - 1:
        signal_pingpong_barrier(wg)


@jit
def end_pingpong(wg: Warpgroup) -> None:
    """Takes the last signal, so that no arrival is left pending."""
    if wg.number == 0:
        await_pingpong_barrier(wg)
