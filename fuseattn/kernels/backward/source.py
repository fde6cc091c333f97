"""The source of the functions that specialise the backward kernels to a site."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...ir.derivatives import slope
from ...ir.dtypes import DType
from ...ir.expr import SCORE, Expr, const, walk
from ...ir.masks import hiding_threshold, without_mask
from ...ir.scores import (
    distance_function,
    key_vectors,
    separate_distances,
    split_scale,
    with_distance_table,
)
from ...ir.spec import Spec
from ...ir.training import needs_row_origin, query_vectors, row_factor
from ..generated import Generated, from_source
from ..printer import Printer
from ..source import Setting, kept_function, staged_offset_function, vectors_function

_MAX_KEY_VECTORS = 4


@functools.lru_cache(maxsize=1024)
def gradient_functions(spec: Spec, setting: Setting, source: Expr = SCORE) -> Generated:
    """`masked` and `unmasked` give the scores, and their derivative by the source apart from a constant `factor`."""
    exprs = {"masked": spec.score, "unmasked": without_mask(spec.score)}
    slopes = {name: slope(expr, source) for name, expr in exprs.items()}
    facts: dict[str, Any] = {"factor": slopes["masked"].factor, "half": setting.half, "drops": spec.kept is not None}
    given, functions = _vectors(spec, setting, facts)
    if {"query", "key"} <= source.reads:  # the kernel loads its tile once
        printer = Printer(setting.signature, in_range=["query", "key"] * (not setting.ragged))
        functions.append(
            printer.function("source", "at, query, key", printer.name(_as_computed(source, spec, setting)))
        )
        given[_as_computed(source, spec, setting)] = "tile[1]"
    scales = setting.half and split_scale(exprs["unmasked"]) is not None
    for name, expr in exprs.items():
        body, facts[f"{name}_scale"] = (scales and split_scale(expr)) or (expr, None)
        varying = slopes[name].over(facts["factor"] or 1.0)
        facts[f"{name}_varies"] = varying is not const(1.0)
        loads = any(part.op == "load" and "query" in part.reads for part in walk(expr))
        extra_tiles = loads or facts["drops"] or facts[f"{name}_varies"] or facts[f"{name}_scale"] is None
        facts[f"{name}_is_light"] = not extra_tiles
        in_range = ["query", "key"] * (name == "unmasked" or not setting.ragged)
        printer = Printer(setting.signature, setting.half, given, in_range)
        scores, derivative = (printer.name(_as_computed(part, spec, setting)) for part in (body, varying))
        if "score" not in body.reads:
            scores = f"tl.where(tile[0] == tile[0], {scores}, {scores})"
        functions.append(printer.function(name, "tile, at, query, key", f"{scores}, {derivative}"))
    facts["has_origin"] = not setting.half or needs_row_origin(spec)
    # Tiles with a scale cannot take an origin. Rows that have such tiles are not hidden, so they need none.
    facts["hidden_below"] = 0.75 * hiding_threshold(spec.score)
    facts["origin_below"] = facts["hidden_below"] if scales else math.inf
    facts["unmasked_reads_staged"] = setting.staged is not None and setting.staged in walk(exprs["unmasked"])
    printer = Printer(setting.signature)
    functions.append(printer.function("row_factor", "row_max, row_sum, at, query", printer.name(row_factor(spec))))
    functions += [] if spec.kept is None else [kept_function(spec.kept, setting, given if setting.hopper else {})]
    return from_source("\n\n".join(functions), **facts)


def _as_computed(expr: Expr, spec: Spec, setting: Setting) -> Expr:
    expr = with_distance_table(expr, distance_function(spec.score), len(setting.signature.ranks) - 1)
    return separate_distances(expr) if setting.half else expr


def _vectors(spec: Spec, setting: Setting, facts: dict[str, Any]) -> tuple[dict[Expr, str], list[str]]:
    """What the Hopper kernel fetches itself: `tile` is the dot products, key vectors, query vectors and a matrix."""
    roots = [_as_computed(root, spec, setting) for root in (spec.score, spec.kept) if root is not None]
    of_keys = [vector for vector in key_vectors(*roots) if "group" not in vector.reads][:_MAX_KEY_VECTORS]
    vectors = {"key": of_keys, "query": query_vectors(spec)} if setting.hopper else {"key": [], "query": []}
    given = {x: f"tile[{place}][{n}]" for place, some in enumerate(vectors.values(), 1) for n, x in enumerate(some)}
    functions = [vectors_function(axis, some, setting.signature) for axis, some in vectors.items() if some]
    if setting.staged:
        given[setting.staged] = "tile[3]"
        functions.append(staged_offset_function(setting.staged, setting.signature))
    facts["key_vector_count"], facts["query_vector_count"] = map(len, vectors.values())
    facts["query_vector_kinds"] = "".join(map(_kind, vectors["query"]))
    return given, functions


def _kind(vector: Expr) -> str:
    """A float, an integer, or a long one, which takes two words."""
    return "f" if vector.dtype.is_float else "l" if vector.dtype is DType.INT64 else "i"
