"""How many of the `row_stats` the Hopper backward kernel fetches for each query. Needs no Triton."""

from __future__ import annotations

import functools

from ...ir.analysis.scores import vectors_along
from ...ir.analysis.separable import query_conditions, set_apart_by_query
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.spec import Spec
from ...ir.training import needs_row_origin

_MAX_QUERY_VECTORS = 2


def query_vectors(spec: Spec) -> list[Expr]:
    """The parts of the score that depend on the query alone, and are stored with the `row_stats`."""
    score = set_apart_by_query(spec.score)
    found = vectors_along("query", *filter(None, (spec.dropout_mask, score)), closed=query_conditions(score))
    return found[:_MAX_QUERY_VECTORS]


@functools.lru_cache(maxsize=1024)
def row_words(spec: Spec) -> int:
    """In words of 32 bits: `delta`, `lse`, the query vectors, and the origin if ordinary rows have one."""
    return 2 + needs_row_origin(spec) + sum(1 + (vector.dtype is DType.INT64) for vector in query_vectors(spec))
