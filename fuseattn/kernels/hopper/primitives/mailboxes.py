"""Mailboxes in shared memory, through which the loader tells the warpgroups their next work item.

They have no barriers. The loader posts a message just before it fills a channel with the item's own tile, and a
warpgroup collects it once that tile has come.
"""

from .channels import stage_of
from .gluon import barrier, gl, jit

_WORDS = gl.constexpr(16)
_STAGES = gl.constexpr(4)  # more than that channel's, since a message is read again after the tile is released


@jit
def allocate_mailboxes(READERS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [READERS * _STAGES, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def mailbox(mailboxes: gl.shared_memory_descriptor, item_count: gl.tensor, W: gl.tensor = 0) -> gl.base_value:
    return mailboxes.index(W * _STAGES + stage_of(item_count, _STAGES))


@jit
def post(box: gl.shared_memory_descriptor, numbers: gl.tuple) -> None:
    """The rest of the message is zeros."""
    place = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    message = place * 0
    for n in gl.static_range(len(numbers)):
        message = gl.where(place == n, numbers[n], message)
    box.store(message)
    barrier()


@jit
def collect(box: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.BlockedLayout([_WORDS], [32], [4], [0])  # every thread holds every word
    message = box.load(layout)
    numbers = ()
    for n in gl.static_range(COUNT):
        numbers += (gl.sum(gl.where(gl.arange(0, _WORDS, layout) == n, message, 0), 0),)
    return numbers
