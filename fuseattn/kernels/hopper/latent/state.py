"""What the warps of the latent kernel share."""

from typing import NamedTuple

from ...common.signature import Operand
from ...portable.decode.kernel import Results
from ...portable.decode.stream_k import Batch, Share
from ..primitives.channels import Channel, hand_over
from ..primitives.gluon import aggregate, gl, jit, mbarrier

PANEL = gl.constexpr(64)  # features, which eight threads move for each row
BY_PANEL = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_WRITTEN, _READ = gl.constexpr(0), gl.constexpr(1)
DECAY, ROW_MAX, ROW_SUM = gl.constexpr(0), gl.constexpr(0), gl.constexpr(1)


@aggregate
class Exchange:
    """One slot, through which the leading warpgroup sends messages to the following one.

    A step's message is its weights and their `DECAY`. A segment's last one is the `ROW_MAX` and the `ROW_SUM`.
    """

    weights: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor  # two vectors, indexed by the names above
    barriers: gl.shared_memory_descriptor

    @jit
    def await_free(self, count: gl.tensor) -> None:
        mbarrier.wait(self.barriers.index(_READ), (count & 1) ^ 1)

    @jit
    def send(self) -> None:
        hand_over(self.barriers.index(_WRITTEN))

    @jit
    def await_filled(self, count: gl.tensor) -> None:
        mbarrier.wait(self.barriers.index(_WRITTEN), count & 1)

    @jit
    def release(self) -> None:
        hand_over(self.barriers.index(_READ))


@aggregate
class Queries:
    """Their features, divided as a `Cache` divides those of the keys."""

    k: gl.shared_memory_descriptor
    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor


@aggregate
class Cache:
    """The channels of a tile. Each is freed as soon as its last matmul ends, since only two tiles may fit."""

    k: Channel
    left: Channel  # the first half of V's features, which the leader sums
    right: Channel  # the second half, which the follower sums


@aggregate
class Program:
    """A key is its value followed by K, so the scores are the sum of three matmuls, one for each channel."""

    q: Operand
    v: Operand  # only where TMA fetches it
    queries: Queries
    cache: Cache
    exchange: Exchange
    results: Results
    share: Share
    batch: Batch
    site: gl.constexpr
    tiles: gl.constexpr


class Counts(NamedTuple):
    """What a program's earlier segments have passed."""

    tiles: gl.tensor  # through the channel
    messages: gl.tensor  # through the exchange
