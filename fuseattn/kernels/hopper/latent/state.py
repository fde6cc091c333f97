"""What the warps of the latent kernel share."""

from typing import NamedTuple

from ...common.signature import Operand
from ...portable.decode.kernel import Results
from ...portable.decode.stream_k import Batch, Share
from ..primitives.channels import Channel, hand_over
from ..primitives.gluon import aggregate, gl, jit, mbarrier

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
class Program:
    """A key is its value followed by K, so S = q_for_values V^T + q_for_keys K^T."""

    q: Operand
    q_for_values: gl.shared_memory_descriptor
    q_for_keys: gl.shared_memory_descriptor
    cache: Channel  # a slot holds a tile of V and one of K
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
