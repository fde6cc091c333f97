"""The source of the functions that specialise the backward kernels to a site."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...ir.analysis.masks import hiding_threshold, without_mask
from ...ir.analysis.scores import distance_function, key_vectors, separate_distances, split_scale, with_distance_table
from ...ir.analysis.separable import query_conditions, set_apart_by_query, transposed
from ...ir.derivatives import derivative
from ...ir.dtypes import DType
from ...ir.expr import SCORE, Expr, const, walk
from ...ir.residual import residual_shift
from ...ir.spec import Spec
from ...ir.training import needs_row_origin, row_factor
from ...ir.weights import as_computed
from ..backward.row_layout import query_vectors
from .contract import BackwardFacts, Source
from .printer import Printer
from .source import (
    Setting,
    dropout_function,
    ranges_function,
    staged_offset_function,
    vectors_function,
    words_functions,
)

_MAX_KEY_VECTORS = 4


@functools.lru_cache(maxsize=1024)
def gradient_source(spec: Spec, setting: Setting, source: Expr = SCORE) -> Source[BackwardFacts]:
    """`masked` and `unmasked` give the scores, and their derivative by the source apart from a constant `factor`."""
    exprs = {"masked": as_computed(spec.score), "unmasked": as_computed(without_mask(spec.score))}
    derivatives = {name: derivative(expr, source) for name, expr in exprs.items()}
    facts: dict[str, Any] = {
        "factor": derivatives["masked"].factor,
        "half": setting.half,
        "has_softmax": spec.has_softmax,
        "has_dropout": spec.dropout_mask is not None,
        "has_words": False,
    }
    given, functions = _vectors(spec, setting, facts)
    if {"query", "key"} <= source.reads:  # the kernel loads its tile once
        printer = Printer(setting.signature, in_range=["query", "key"] * (not setting.needs_bounds_check))
        functions.append(printer.function("source", "at, query, key", printer.name(_as_printed(source, spec, setting))))
        given[_as_printed(source, spec, setting)] = "tile.source"
    scales = setting.half and spec.has_softmax and split_scale(exprs["unmasked"]) is not None
    for name, expr in exprs.items():
        body, facts[f"{name}_scale"] = (scales and split_scale(expr)) or (expr, None)
        varying = derivatives[name].over(facts["factor"] or 1.0)
        facts[f"{name}_derivative_varies"] = varying is not const(1.0)
        printed = [_as_printed(part, spec, setting) for part in (body, varying)]
        decided = []
        if setting.hopper and name == "masked":
            printed = [*map(set_apart_by_query, printed)]
            facts["has_words"] = bool(decided := query_conditions(printed[0]))
            functions += words_functions([*map(transposed, decided)], setting.signature) if decided else []
        loaded = walk(set_apart_by_query(expr), closed=decided)
        loads = any(part.op == "load" and "query" in part.reads for part in loaded)
        extra_tiles = (
            loads or facts["has_dropout"] or facts[f"{name}_derivative_varies"] or facts[f"{name}_scale"] is None
        )
        facts[f"{name}_is_light"] = not (extra_tiles or (name == "masked" and setting.needs_bounds_check))
        in_range = ["query", "key"] * (name == "unmasked" or not setting.needs_bounds_check)
        printer = Printer(setting.signature, setting.half, given, in_range)
        for part in printed:
            printer.name_as_bits(part, decided, keys_are_columns=False)
        scores, by_source = map(printer.name, printed)
        if "score" not in body.reads:
            scores = f"tl.where(tile.dots == tile.dots, {scores}, {scores})"
        functions.append(printer.function(name, "tile, at, query, key", f"{scores}, {by_source}"))
    may_hide = facts["masked_scale"] is None  # behind a finite constant
    facts["hidden_below"] = 0.75 * hiding_threshold(spec.score) if may_hide else -math.inf
    facts["residual_shift"], facts["fetches_origin"] = residual_shift(spec), needs_row_origin(spec)
    facts["unmasked_reads_staged"] = setting.staged is not None and setting.staged in walk(exprs["unmasked"])
    printer = Printer(setting.signature)
    functions.append(printer.function("row_factor", "row_max, row_sum, at, query", printer.name(row_factor(spec))))
    functions.append(ranges_function(spec.score, setting.signature))
    functions += (
        []
        if spec.dropout_mask is None
        else [dropout_function(spec.dropout_mask, setting, given if setting.hopper else {})]
    )
    return Source("\n\n".join(functions), BackwardFacts(**facts))


def _as_printed(expr: Expr, spec: Spec, setting: Setting) -> Expr:
    expr = with_distance_table(expr, distance_function(spec.score), len(setting.signature.ranks) - 1)
    return separate_distances(expr) if setting.half else expr


def _vectors(spec: Spec, setting: Setting, facts: dict[str, Any]) -> tuple[dict[Expr, str], list[str]]:
    """The text of what the Hopper kernel fetches itself, and the functions with which it does so."""
    roots = [_as_printed(root, spec, setting) for root in (spec.score, spec.dropout_mask) if root is not None]
    roots[0] = set_apart_by_query(roots[0])
    of_keys = key_vectors(*roots, closed=query_conditions(roots[0]))
    of_keys = [vector for vector in of_keys if "group" not in vector.reads][:_MAX_KEY_VECTORS]
    vectors = {"key": of_keys, "query": query_vectors(spec)} if setting.hopper else {"key": [], "query": []}
    given = {x: f"tile.{axis}_vectors[{n}]" for axis, some in vectors.items() for n, x in enumerate(some)}
    functions = [vectors_function(axis, some, setting.signature) for axis, some in vectors.items() if some]
    if setting.staged:
        given[setting.staged] = "tile.staged"
        functions.append(staged_offset_function(setting.staged, setting.signature))
    facts["key_vector_count"], facts["query_vector_count"] = map(len, vectors.values())
    facts["query_vector_kinds"] = "".join(map(_kind, vectors["query"]))
    return given, functions


def _kind(vector: Expr) -> str:
    """A float, an integer, or a long one, which takes two words."""
    return "f" if vector.dtype.is_float else "l" if vector.dtype is DType.INT64 else "i"
