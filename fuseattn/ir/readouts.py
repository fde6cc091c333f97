"""The specs of a second pass over a site's scores, which has no softmax: see `weights.py`."""

from __future__ import annotations

import functools
from dataclasses import replace

from .build import apply, rewrite
from .dtypes import DType
from .expr import INDEX_LIMIT, ROW_SUM, WEIGHTED, Expr, index, load
from .spec import Spec
from .table import WEIGHT

_OTHER_AXIS = {"query": "key", "key": "query"}


def summing(spec: Spec) -> Spec:
    """Its one row output is the sum of the weights."""
    return replace(spec, output=WEIGHTED, row_outputs=(ROW_SUM,))


@functools.lru_cache(maxsize=256)
def transposed(spec: Spec, group: Expr) -> Spec:
    """With keys in the place of queries. They are repeated, so each head of Q is a head of its own."""

    def swapped(leaf: Expr) -> Expr | None:
        if leaf.op in _OTHER_AXIS:
            return index(_OTHER_AXIS[leaf.op], leaf.extent)
        if leaf.op in ("head", "group"):
            return apply("floor_divide" if leaf.op == "head" else "remainder", index("head", INDEX_LIMIT), group)
        return None

    return replace(spec, score=rewrite(spec.score, swapped))


@functools.lru_cache(maxsize=256)
def times_matrix(spec: Spec, slot: int, dtype: DType) -> Spec:
    """With each weight multiplied by a number of its own, which that slot holds."""
    factor = load(slot, dtype, map(index, ("batch", "head", "group", "query", "key")))
    marked = rewrite(spec.score, lambda x: apply(WEIGHT, apply("mul", x.args[0], factor)) if x.op == WEIGHT else None)
    return replace(spec, score=marked)
