"""The bytes that cross HBM for a site: operator by operator in eager, and once fused."""

from __future__ import annotations

from collections.abc import Iterable

from .match import Attention
from .sizes import Sizes
from .trace import Value


def stored_bytes(value: Value, sizes: Sizes) -> int:
    """A broadcast axis takes no memory."""
    return (
        sizes.count(n for n, stride in zip(value.shape, value.strides, strict=True) if stride != 0)
        * value.dtype.itemsize
    )


def eager_bytes(values: Iterable[Value], sizes: Sizes) -> int:
    """Each operator reads its inputs and writes its result."""
    kernels = [value for value in values if value.op is not None and not value.is_view]
    return sum(stored_bytes(tensor, sizes) for value in kernels for tensor in (value, *value.inputs))


def captured_bytes(attention: Attention, sizes: Sizes) -> int:
    """Masks, biases and tables, each read once, and the statistics written."""
    values = (*attention.slots.tensors, *(view.value for view in attention.row_outputs))
    return sum(stored_bytes(value, sizes) for value in values)
