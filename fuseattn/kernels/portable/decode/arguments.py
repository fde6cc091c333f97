"""The arguments of the decode, latent and merge kernels, besides the prefill's `Tiles`. See `common/signature.py`."""

from __future__ import annotations

from typing import Any, NamedTuple


class DecodeGrid(NamedTuple):
    heads: Any  # of K and V
    groups: Any  # heads of Q for each of those
    row_tiles: Any  # for each pack of heads
    parts: Any  # with split-K the splits of each sequence, and with stream-K the programs that share all sequences
    sequences: Any = None  # only with stream-K


class Partial(NamedTuple):
    """The partial softmax states that wait for the merge, or `Partial(0)` where there is no merge.

    A row has `parts` slots with split-K. With stream-K, the same row of all sequences shares `parts + sequences`.
    """

    weighted: Any  # float32 (slot, value_width)
    max_and_sum: Any = None  # float32 (slot, 2)
    first_and_last: Any = None  # only with stream-K, int32 (row, 2): the parts that hold the row
