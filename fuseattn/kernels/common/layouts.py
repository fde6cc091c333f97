"""Which tensors Hopper's copy engine can read: their rows must be contiguous and start on 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...ir.analysis.rows import aligned_load, as_scaled_blocks
from ...ir.analysis.scores import matrix_load
from ...ir.build import linear
from ...ir.dtypes import TORCH_DTYPES
from ...ir.evaluate import Captured
from ...ir.expr import Expr
from ..call import Call

_AXES = {"batch": 0, "head": 1, "group": 2, "query": 3, "key": 3, "feature": 4}
_WORTH_A_COPY = 512  # queries for each key, from which TMA repays copying an operand that it cannot read


def sizes_read(shape: Sequence[int], *roots: Expr) -> list[int]:
    """The batch, the heads and the group of Q's shape, with one for an axis that these expressions ignore."""
    axes = zip(("batch", "head", "group"), shape, strict=False)
    return [size if any(axis in root.reads for root in roots) else 1 for axis, size in axes]


def readable_by_tma(tensor: Tensor) -> bool:
    outer = [
        stride * tensor.element_size()
        for size, stride in zip(tensor.shape[:4], tensor.stride(), strict=False)
        if size > 1
    ]
    return tensor.stride(4) == 1 and tensor.data_ptr() % 16 == 0 and all(n and n % 16 == 0 for n in outer)


def view_of_load(load: Expr, captured: Captured, shape: Sequence[int]) -> Tensor | None:
    """The operand that a load of its elements gives, if strides can express that."""
    tensor, strides = captured.tensors[load.slot], [0] * 5
    offset = tensor.storage_offset()
    for at, stride in zip(load.args, tensor.stride(), strict=True):
        terms, start = linear(at)
        offset += start * stride
        for atom, factor in terms.items():
            if atom.op not in _AXES or factor < 0:
                return None
            strides[_AXES[atom.op]] += factor * stride
    return tensor.as_strided(shape, strides, offset)


def _has_aligned_rows(load: Expr, call: Call) -> bool:
    tensor = call.captured.tensors[load.slot]
    outer = (stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1)
    is_aligned = tensor.data_ptr() % 16 == 0 and tensor.stride(-1) == 1 and all(stride % 8 == 0 for stride in outer)
    return is_aligned and tensor.dtype == TORCH_DTYPES[load.dtype]


def _suits_latent_loader(row: Expr | None, operand: Tensor, call: Call) -> bool:
    if row is None:
        return readable_by_tma(operand)
    blocks = as_scaled_blocks(row, operand.shape[4])
    return blocks is not None and _has_aligned_rows(blocks.load, call)


def suits_tma(call: Call) -> bool:
    half = call.q.dtype == call.v.dtype and call.q.element_size() == 2
    if call.spec.latent:  # its kernel reads Q and writes the result in any layout
        _, keys, values = call.spec.operands
        return half and _suits_latent_loader(keys, call.k, call) and _suits_latent_loader(values, call.v, call)
    if not all(_has_aligned_rows(load, call) for load in map(aligned_load, call.spec.operands[1:]) if load):
        return False
    if not half or call.q.shape[4] % 8 or not readable_by_tma(call.out):
        return False
    fetched = [t for t, row in zip((call.q, call.k, call.v), call.spec.operands, strict=True) if row is None]
    cached = (t for t in fetched if t is not call.q)
    repeated = any(size > 1 and not stride for t in cached for size, stride in zip(t.shape, t.stride(), strict=True))
    copies_pay = call.q.shape[2] * call.q.shape[3] >= _WORTH_A_COPY and not repeated
    return call.out.element_size() == 2 and (copies_pay or all(map(readable_by_tma, fetched)))


def _matrix_strides(call: Call) -> tuple[Tensor, dict[str, int], list[tuple[int, int]]] | None:
    """The tensor of the score's matrix load, its query and key strides, and the size and stride of each other axis."""
    if (load := matrix_load(call.spec.score)) is None:
        return None
    tensor = call.captured.tensors[load.slot]
    if tensor.dtype != TORCH_DTYPES[load.dtype]:
        return None
    axes = list(zip(load.args, tensor.shape, tensor.stride(), strict=True))
    inner = {at.op: stride for at, _, stride in axes if at.op in ("query", "key")}
    return tensor, inner, [(size, stride) for at, size, stride in axes if at.op not in inner and size > 1]


def can_stage(call: Call) -> bool:
    if (found := _matrix_strides(call)) is None:
        return False
    tensor, inner, outer = found
    offsets = [stride * tensor.element_size() for stride in (inner["query"], *(stride for _, stride in outer))]
    return inner["key"] == 1 and inner["query"] > 0 and all(n % 16 == 0 for n in (tensor.data_ptr(), *offsets))


def staged_matrices(call: Call) -> Tensor:
    """The matrix load's tensor as (1, 1, step, query, key), where the steps are 16 bytes and reach every matrix."""
    found = _matrix_strides(call)
    assert found is not None
    tensor, inner, outer = found
    step = 16 // tensor.element_size()
    steps = sum((size - 1) * stride for size, stride in outer) // step + 1
    matrices = tensor.as_strided((1, 1, steps, call.q.shape[3], call.k.shape[3]), (0, 0, step, inner["query"], 1))
    return matrices.view(torch.uint8) if tensor.dtype == torch.bool else matrices
