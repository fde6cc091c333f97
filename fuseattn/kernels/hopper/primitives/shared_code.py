"""A kernel's side of `runtime/shared_code.py`, by which several warpgroups run the first partition's code."""

from .gluon import gl, jit


@jit
def shared_code_warpgroup(COUNT: gl.constexpr, REGISTERS: gl.constexpr, LOADER_REGISTERS: gl.constexpr) -> gl.tensor:
    """The number of the one that calls. The comment is what that module looks for."""
    return gl.inline_asm_elementwise(
        f"mov.u32 $0, 0; // shared code: {COUNT} warpgroups, {REGISTERS} and {LOADER_REGISTERS} registers",
        "=r",
        [],
        gl.int32,
        False,
        1,
    )


@jit
def stand_in() -> None:
    """A partition whose warps go to the first one's code. If they came here, the others would wait for ever."""
    gl.inline_asm_elementwise("trap; // $0", "=r", [], gl.int32, False, 1)
