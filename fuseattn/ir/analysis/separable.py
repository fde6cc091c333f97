"""The conditions of a mask that a kernel can decide for many keys at once, with no comparison for each score."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..build import apply
from ..expr import Expr, joined_by, node, walk
from ..recursion import recursive, remembering
from .tiles import block_size

MOST_KEYS = 128  # in any kernel's tile
_MOST_CONDITIONS = 2  # each takes registers


class Labels(NamedTuple):
    """The sides of an equality, such as that of the documents' numbers."""

    of_query: Expr
    of_key: Expr


def selects_scores(expr: Expr) -> bool:
    """Whether it chooses a float for each score of a tile."""
    return expr.op == "where" and expr.dtype.is_float and ("score" in expr.reads or {"query", "key"} <= expr.reads)


@recursive
def is_key_range(condition: Expr) -> bool:
    """Whether it only compares the key with limits that are the same all along a row."""
    if condition.op in ("logical_and", "logical_or"):
        return all(map(is_key_range, condition.args))
    return condition.op == "le" and [arg.op for arg in condition.args if arg.reads & {"key", "score"}] == ["key"]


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


@remembering()
def set_apart(score: Expr) -> Expr:
    """`where(separable & other, a, b)` as two nested `where`s. It avoids `apply`, which would join them again.

    If the separable parts read no tensor, only the ranges of keys among them are set apart.
    """
    done: dict[Expr, Expr] = {}
    for expr in walk(score):
        args = tuple(done[arg] for arg in expr.args)
        done[expr] = expr if args == expr.args else node(expr.op, expr.dtype, args, expr.value)
        if selects_scores(expr) and (join := args[0].op) in ("logical_and", "logical_or"):
            parts = joined_by(join, args[0])
            goes_first: Callable[[Expr], bool] = is_separable if any(map(_is_loaded, parts)) else is_key_range
            first, others = ([part for part in parts if goes_first(part) is wanted] for wanted in (True, False))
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
