"""Rows of a wide head, which stay in memory and are loaded a few features at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...ir import spec
from ..codegen.contract import Head
from .coordinates import rows_of
from .signature import Operand

NARROW_HEAD_SIZE = tl.constexpr(spec.NARROW_HEAD_SIZE)


class WideRows(NamedTuple):
    starts: tl.tensor  # a column of pointers
    exists: tl.tensor
    feature_stride: tl.tensor
    size: tl.tensor


@triton.jit
def wide_rows(operand: Operand, at: Head, row: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> WideRows:
    column = row[:, None]
    return WideRows(rows_of(operand, at, column, column * 0), column < length, operand.feature_stride, SIZE)


@triton.jit
def load_features(rows: WideRows, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """With zeros past the ends."""
    feature = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows.starts + feature.to(tl.int64) * rows.feature_stride, rows.exists & (feature < rows.size), 0.0)
