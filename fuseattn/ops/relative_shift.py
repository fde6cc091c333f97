"""The operator for the part of a matmul that a relative shift reads."""

from __future__ import annotations

import math

from torch import Tensor

from ..ir.dtypes import FROM_TORCH
from ..ir.evaluate import Captured
from ..ir.expr import SCORE, WEIGHTED
from ..ir.policy import Policy
from ..ir.spec import Spec
from ..kernels.call import Shifted
from ..runtime.shortcuts import Invocation, Request
from .registry import define

_ALIGNMENT = 16  # of a row, in elements


def _empty(left: Tensor, right: Tensor, first: int, queries: int, keys: int) -> Tensor:
    columns = (keys + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return left.new_empty((*left.shape[:-2], left.shape[-2] // queries, queries, columns))


def _shifted_products(left: Tensor, right: Tensor, first: int, queries: int, keys: int) -> Invocation:
    """Element (group, query, key) is that of `left @ right.mT` at (group * queries + query, first + key - query).

    It is zero where there is no such column. The operands are matrices, or batches of them.
    """

    def request() -> Request:
        is_product = left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-1]
        if not is_product or left.dtype != right.dtype or left.shape[-2] % queries:
            raise ValueError(f"fuseattn::shifted_products cannot take {left.shape} and {right.shape}")
        result, heads = _empty(left, right, first, queries, keys), math.prod(left.shape[:-2])
        q = left.view(1, heads, *result.shape[-3:-1], left.shape[-1])
        k = right.view(1, heads, 1, *right.shape[-2:])
        out = result.view(1, heads, *result.shape[-3:])
        spec = Spec(SCORE, WEIGHTED, FROM_TORCH[left.dtype], tf32=True)
        call = Shifted(spec, Policy(), q, k, k, Captured((), (first, keys)), out, row_out=out[..., :0])
        return Request(call if out.numel() else None, ("q", "k"), {"out": result})

    return Invocation(("shifted_products", first, queries, keys), (left, right), request)


define(
    "shifted_products(Tensor left, Tensor right, SymInt first, SymInt queries, SymInt keys) -> Tensor",
    _shifted_products,
    _empty,
)
