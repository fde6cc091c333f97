"""The arguments of `fuseattn_quantise`. See `common/signature.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class QuantizedOperand(NamedTuple):
    """The results. Those that the operand does not have are 0."""

    quantized: Any  # FP8, in whole blocks of rows. Each block of V is transposed
    scales: Any  # float32 (batch, head, group, query or block of keys)
    ratios: Any  # float32 (batch, head, key): log2 of a key's stored scale over its block's


class BlockGrid(NamedTuple):
    heads: Any
    groups: Any
    blocks: Any  # of rows, in one head
    length: Any  # rows in one head
    all_blocks: Any


@dataclass(frozen=True)
class Form:
    name: str  # "q", "k" or "v"
    size: int  # features
    width: int  # the same, padded
    rotates: bool  # whether the rows are multiplied by a Hadamard matrix first
    is_quantized: bool  # whether the operand is stored in FP8 already
