"""Channels: circular queues of shared-memory buffers, from the loader to the computing warpgroups.

    loader:     await_free(n)    fetch                  (TMA signals `filled`)
    warpgroup:  await_filled(n)  multiply or load_tile  release(n)

Each side counts the tiles that it has handled. Tile n lies in stage n % stages, and the barriers of that stage are then
in phase n // stages % 2.
"""

from collections.abc import Iterable

from ...codegen.contract import Head
from .barriers import WARPS, arrive_by_warps
from .gluon import aggregate, barrier, constexpr_function, fence_async_shared, gl, jit, mbarrier, tma


@jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(allocated.index(n), count=ARRIVALS)
    return allocated


@jit
def allocate_buffers(descriptors: gl.tuple, SLOTS: gl.constexpr, HEIGHT: gl.constexpr) -> gl.tuple:
    """For each descriptor. TMA wants them with the five axes of an operand, of which a tile spans the last two."""
    return [
        gl.allocate_shared_memory(d.dtype, [SLOTS, 1, 1, 1, HEIGHT, d.block_type.shape[-1]], d.layout)
        for d in descriptors
    ]


@jit
def present(first: gl.base_value, second: gl.base_value) -> gl.tuple:
    """Of two arguments, such as a tensor's from `chunk_descriptors`."""
    return (first,) if second is None else (first, second)


@constexpr_function
def _total(numbers: Iterable[int]) -> int:
    return sum(numbers)


@jit
def stage_of(count: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return (count.to(gl.uint32) % STAGES).to(gl.int32)


@jit
def hand_over(signal: gl.shared_memory_descriptor, pred: gl.tensor = True) -> None:
    """Gives up a buffer that these warps have read or written.

    TMA and WGMMA reach shared memory through the async proxy, so a barrier alone does not order them after a thread's
    own loads and stores. Every thread fences, and then one arrives for all.
    """
    fence_async_shared()
    barrier()
    mbarrier.arrive(signal, pred=pred)


@aggregate
class Channel:
    """A slot holds a tile of one tensor or of two, which share its barriers.

    WGMMA wants sizes that are powers of two, so a tile of 80 features is held in two chunks, of 64 and 16. Where each
    warpgroup gets tiles of its own, a stage has a slot for each, which `W` selects.
    """

    sources: gl.tuple  # a TMA descriptor for each chunk of a slot
    buffers: gl.tuple  # likewise, each indexed by the slot
    filled: gl.shared_memory_descriptor  # a barrier for each slot
    free: gl.shared_memory_descriptor
    first_chunks: gl.constexpr  # how many of the chunks are the first tensor's
    stages: gl.constexpr
    slots_per_stage: gl.constexpr
    only_matmuls: gl.constexpr  # whether WGMMA alone reads it, and no thread
    dtype: gl.constexpr

    @jit
    def slot(self, count: gl.tensor, W: gl.tensor = 0) -> gl.tensor:
        return stage_of(count, self.stages) * self.slots_per_stage + W

    @jit
    def phase(self, count: gl.tensor) -> gl.tensor:
        return (count.to(gl.uint32) // self.stages & 1).to(gl.int32)

    @jit
    def tiles(self, slot: gl.tensor) -> gl.tuple:
        """Its chunks, as matrices."""
        return [buffer.index(slot).reshape([buffer.shape[-2], buffer.shape[-1]]) for buffer in self.buffers]

    @jit
    def both_tiles(self, slot: gl.tensor) -> gl.tuple:
        """The chunks of the first tensor, and those of the second."""
        chunks = self.tiles(slot)
        return chunks[: self.first_chunks], chunks[self.first_chunks :]

    @jit
    def await_free(self, count: gl.tensor, W: gl.tensor = 0) -> gl.tensor:
        """Returns the slot. A new barrier counts as having passed phase one, so the first round does not wait."""
        slot, phase = self.slot(count, W), self.phase(count)
        mbarrier.wait(self.free.index(slot), phase ^ 1)
        return slot

    @jit
    def fetch(self, slot: gl.tensor, at: Head, row: gl.tensor, column: gl.tensor, MORE_BYTES: gl.constexpr = 0) -> None:
        """Starts to fill a slot. Its barrier also waits for `MORE_BYTES`, which the caller must copy."""
        filled = self.filled.index(slot)
        mbarrier.expect(filled, _total([source.block_type.nbytes for source in self.sources]) + MORE_BYTES)
        for n in gl.static_range(len(self.sources)):
            first_column = column if n == 0 or n == self.first_chunks else column + self.buffers[n - 1].shape[-1]
            corner = [at.batch, at.head, at.group, row, first_column]
            tma.async_copy_global_to_shared(self.sources[n], corner, filled, self.buffers[n].index(slot))

    @jit
    def await_filled(self, count: gl.tensor, W: gl.tensor = 0, pred: gl.tensor = True) -> gl.tensor:
        """Returns the slot."""
        slot = self.slot(count, W)
        mbarrier.wait(self.filled.index(slot), self.phase(count), pred)
        return slot

    @jit
    def load_tile(self, tile: gl.shared_memory_descriptor, example: gl.tensor) -> gl.tensor:
        """The one way for threads to read what TMA wrote under these barriers. A vector is a row of `example`."""
        gl.static_assert(not self.only_matmuls, "this channel is released without a proxy fence")
        return tile.load(example.type.layout if len(tile.shape) == 2 else gl.SliceLayout(0, example.type.layout))

    @jit
    def release_slot(self, slot: gl.tensor, pred: gl.tensor = True) -> None:
        """The one way to free a slot. A matmul that has ended needs no fence, which would cost 1 to 2%."""
        if self.only_matmuls:
            arrive_by_warps(self.free.index(slot), pred)
        else:
            hand_over(self.free.index(slot), pred)

    @jit
    def release(self, count: gl.tensor, W: gl.tensor = 0) -> None:
        self.release_slot(self.slot(count, W))


@jit
def allocate_channel(
    first: gl.tuple,
    STAGES: gl.constexpr,
    HEIGHT: gl.constexpr,
    READERS: gl.constexpr = 1,
    SLOTS_PER_STAGE: gl.constexpr = 1,
    ONLY_MATMULS: gl.constexpr = False,
    second: gl.tuple = None,
) -> Channel:
    """For the descriptors of each tensor's chunks. A slot is free once `READERS` warpgroups have released it."""
    sources = first if second is None else first + second
    slots: gl.constexpr = STAGES * SLOTS_PER_STAGE
    buffers = allocate_buffers(sources, slots, HEIGHT)
    filled, free = allocate_barriers(slots, 1), allocate_barriers(slots, READERS * WARPS if ONLY_MATMULS else READERS)
    return Channel(sources, buffers, filled, free, len(first), STAGES, SLOTS_PER_STAGE, ONLY_MATMULS, sources[0].dtype)


@jit
def staged_corner(staged: Channel, at: Head, captured: gl.tuple, site: gl.constexpr) -> Head:
    """Where a head's bias or mask lies. The descriptor's third axis steps through the tensor 16 bytes at a time."""
    per_step: gl.constexpr = 128 // staged.dtype.primitive_bitwidth
    step = (site.staged_offset(at, captured) // per_step).to(gl.int32)
    return Head(step * 0, step * 0, step)
