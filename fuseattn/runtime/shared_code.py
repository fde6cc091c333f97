"""Lets a kernel's computing warpgroups run one copy of their code.

Triton compiles a copy for each partition. Three copies overflow the instruction cache, which short work items then wait
for. So a kernel gives its code to the first partition, leaves the next ones empty, and calls `shared_code_warpgroup`.
This module rewrites its PTX so that the threads of the empty partitions take themselves for the first one's:

| In Triton's PTX | Becomes |
|---|---|
| The thread's number | That within its warpgroup, for all that compute |
| Named barrier 0, the first partition's | One for each of those warpgroups |
| Registers that move to the first partition and back | One move, from the loader to all of them |

Such code must take no scratch memory from Triton, since the warpgroups would share it: no reduction across warps, and
only trivial conversions of layout.
"""

from __future__ import annotations

import re

_MARK = re.compile(r"mov\.u32 (\S+), 0; // shared code: (\d+) warpgroups, (\d+) and (\d+) registers")
_MOVE = re.compile(r"setmaxnreg\.\w+\.sync\.aligned\.u32\s+(\d+);")
_ENTRY = re.compile(r"^\.visible \.entry [^{]*\{", re.MULTILINE)
_FIRST_BARRIER = 12  # above Triton's own, and the ping-pong barriers
# Only through that shuffle does ptxas keep the warpgroup, and all that follows from it, in uniform registers.
_HEADER = """
.reg .b32 %own_thread, %own_warpgroup, %own_barrier, %thread_bits;
.reg .pred %computes;
mov.u32 %own_thread, %tid.x;
shfl.sync.idx.b32 %own_warpgroup, %own_thread, 0, 31, -1;
shr.u32 %own_warpgroup, %own_warpgroup, 7;
add.u32 %own_barrier, %own_warpgroup, {first_barrier};
setp.lt.u32 %computes, %own_warpgroup, {warpgroups};
selp.b32 %thread_bits, 127, 1023, %computes;
and.b32 %own_thread, %own_thread, %thread_bits;
"""


def shared_ptx(ptx: str) -> str | None:
    """None if the kernel does not ask. A kernel that cannot be rewritten would hang, so that is an error."""
    if not (mark := _MARK.search(ptx)):
        return None
    warpgroups, computing, loading = mark.groups()[1:]
    moves = {computing: "inc", loading: "dec"}

    def move(found: re.Match[str]) -> str:
        return f"setmaxnreg.{moves[found[1]]}.sync.aligned.u32 {found[1]};" if found[1] in moves else ""

    ptx = _MARK.sub(r"mov.u32 \1, %own_warpgroup;", ptx).replace("%tid.x", "%own_thread")
    # The real number has the same low bits, and ptxas can read that again where it would spill ours.
    for thread in re.findall(r"mov\.u32\s+(%r\d+), %own_thread;", ptx):
        ptx = re.sub(rf"and\.b32\s+(%r\d+), {thread}, 127;", r"mov.u32 \1, %tid.x; and.b32 \1, \1, 127;", ptx)
    ptx, barriers = re.subn(r"\bbar\.sync\s+0, 128;", "bar.sync %own_barrier, 128;", ptx)
    ptx = _MOVE.sub(move, ptx)
    header = _HEADER.format(warpgroups=warpgroups, first_barrier=_FIRST_BARRIER)
    ptx, entries = _ENTRY.subn(lambda found: found[0] + header, ptx)
    is_left = re.search(r"\bbar(rier)?\.[\w.]+\s+0\b|%warpid", ptx)
    has_moves = loading in _MOVE.findall(ptx) and _MOVE.findall(mark.string[: mark.start()])[-1:] == [computing]
    if is_left or not (barriers and entries == 1 and has_moves):
        raise RuntimeError("this version of Triton lays out a kernel's partitions in an unknown way")
    return ptx
