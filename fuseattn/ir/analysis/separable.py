"""The conditions of a mask that a kernel can decide for many keys at once, with no comparison for each score."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..build import apply, rewrite
from ..expr import Expr, index, joined_by, node, walk
from ..recursion import recursive, remembering
from .runs import is_key_range
from .tiles import KEYS, QUERIES, block_size

MOST_KEYS = 128  # in any kernel's tile
_MOST_CONDITIONS = 2  # each takes registers


class Labels(NamedTuple):
    """The sides of an equality, such as that of the documents' numbers."""

    of_query: Expr
    of_key: Expr


def selects_scores(expr: Expr) -> bool:
    """Whether it chooses a float for each score of a tile."""
    return expr.op == "where" and expr.dtype.is_float and ("score" in expr.reads or {"query", "key"} <= expr.reads)


def varies_within_a_tile(expr: Expr) -> bool:
    """Along its keys. A table of whole blocks of keys does not."""
    return "key" in expr.reads and (block_size(expr, "key") or 1) % MOST_KEYS != 0


def labels_of(condition: Expr) -> Labels | None:
    """Only loaded labels count. They tend to come in runs, where a formula's, such as `key % 64`, do not."""
    if condition.op != "eq" or not condition.args[0].dtype.is_int:
        return None
    labels = Labels(*sorted(condition.args, key=lambda side: "key" in side.reads))
    are_apart = "key" not in labels.of_query.reads and "query" not in labels.of_key.reads
    return labels if are_apart and "load" in labels.of_key.reads else None


@recursive
def is_separable(condition: Expr) -> bool:
    if "score" in condition.reads:
        return False
    if "query" not in condition.reads or not varies_within_a_tile(condition):
        return True
    if condition.op in ("logical_and", "logical_or", "logical_not"):
        return all(map(is_separable, condition.args))
    return is_key_range(condition) or labels_of(condition) is not None


def _is_decided_by_key(part: Expr, parts: list[Expr]) -> bool:
    """If the separable parts read no tensor, only the ranges of keys among them are worth it."""
    return is_separable(part) if any(map(_is_loaded, parts)) else is_key_range(part)


@remembering()
def set_apart(score: Expr, goes_first: Callable[[Expr, list[Expr]], bool] = _is_decided_by_key) -> Expr:
    """`where(separable & other, a, b)` as two nested `where`s. It avoids `apply`, which would join them again.

    `goes_first` is asked of each part of a condition, and is given all the parts too.
    """
    done: dict[Expr, Expr] = {}
    for expr in walk(score):
        args = tuple(done[arg] for arg in expr.args)
        done[expr] = expr if args == expr.args else node(expr.op, expr.dtype, args, expr.value)
        if selects_scores(expr) and (join := args[0].op) in ("logical_and", "logical_or"):
            parts = joined_by(join, args[0])
            first, others = ([part for part in parts if goes_first(part, parts) is wanted] for wanted in (True, False))
            if first and others:
                outer, inner = (functools.reduce(functools.partial(apply, join), some) for some in (first, others))
                rest = node("where", expr.dtype, (inner, *args[1:]))
                branches = (rest, args[2]) if join == "logical_and" else (args[1], rest)
                done[expr] = node("where", expr.dtype, (outer, *branches))
    return done[score]


def _is_loaded(condition: Expr) -> bool:
    return "load" in condition.reads and is_separable(condition)


@remembering()
def loaded_conditions(score: Expr) -> list[Expr]:
    """The separable ones that read a tensor, once they are `set_apart`. A kernel decides them ahead of the scores."""
    conditions = dict.fromkeys(expr.args[0] for expr in walk(score) if selects_scores(expr))
    return [*filter(_is_loaded, conditions)][:_MOST_CONDITIONS]


@functools.lru_cache(maxsize=1024)
def transposed(condition: Expr) -> Expr:
    """With the queries and the keys exchanged, as they are in the tiles of the Hopper backward kernel."""
    sizes, axes = {QUERIES: KEYS, KEYS: QUERIES}, {"query": "key", "key": "query"}
    return rewrite(condition, lambda expr: index(axes[expr.op], expr.extent) if expr.op in axes else sizes.get(expr))


def _is_decided_by_query(part: Expr, parts: list[Expr]) -> bool:
    """A key's own conditions are not, since a warpgroup holds them for all its steps."""
    if "score" in part.reads or "query" not in part.reads:
        return False
    return _is_decided_by_key(transposed(part), [transposed(x) for x in parts if "query" in x.reads])


def set_apart_by_query(score: Expr) -> Expr:
    return set_apart(score, _is_decided_by_query)


@remembering()
def query_conditions(score: Expr) -> list[Expr]:
    """Those that a kernel can decide for many queries at once, after `set_apart_by_query`."""
    conditions = dict.fromkeys(expr.args[0] for expr in walk(score) if selects_scores(expr))
    return [condition for condition in conditions if _is_decided_by_query(condition, [condition])][:_MOST_CONDITIONS]
