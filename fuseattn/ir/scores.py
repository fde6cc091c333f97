"""Forms of a score expression that a kernel evaluates faster."""

from __future__ import annotations

import functools
import math

from .build import apply, cast, key_side, rewrite, summed, where
from .dtypes import DType
from .expr import SCORE, Expr, const, find


def split_scale(score: Expr) -> tuple[Expr, float] | None:
    """`score` as an expression times a positive constant, where multiplying that by log2(e) is safe.

    It is not where a finite mask may lie in the score: `finfo.min` overflows, and -1e9 rounds away the difference
    from the row's maximum.
    """
    if score.op == "where" and "score" not in score.args[0].reads:
        condition, chosen, other = score.args
        hidden = const(-math.inf)
        if hidden in (chosen, other) and (inner := split_scale(other if chosen is hidden else chosen)):
            branches = (hidden, inner[0]) if chosen is hidden else (inner[0], hidden)
            return where(condition, *branches), inner[1]
    if score.op == "mul" and score.args[1].is_const and 0 < score.args[1].value < math.inf:
        inner = split_scale(score.args[0])
        return inner and (inner[0], inner[1] * score.args[1].value)
    return (score, 1.0) if _is_moderate(score) else None


def _is_moderate(term: Expr) -> bool:
    """Dot products, small numbers, and slopes times distances, as opposed to what might be a mask."""
    if term is SCORE or max(map(abs, term.bounds)) < 2**16:
        return True
    if term.op in ("add", "sub"):
        return all(map(_is_moderate, term.args))
    if term.op == "mul":
        factor, keyed = sorted(term.args, key=lambda arg: bool(arg.reads & {"key", "score"}))
        distance = keyed.op == "cast" and keyed.args[0].dtype.is_int and "load" not in keyed.reads
        slope = factor.op == "load" and not factor.reads & {"query", "key"} and distance and not _is_flag(keyed)
        return slope or (_is_moderate(factor) and _is_moderate(keyed))
    return False


def _is_flag(expr: Expr) -> bool:
    return expr.bounds[1] - expr.bounds[0] <= 1


def separate_distances(score: Expr) -> Expr:
    """Converts the row's part and the key's part of a distance to float apart, each once, and not every difference."""

    def separated(expr: Expr) -> Expr | None:
        if expr.op != "cast" or expr.dtype is not DType.FLOAT32 or not expr.args[0].dtype.is_int:
            return None
        if expr.args[0].op == "abs":
            inner = separated(cast(expr.args[0].args[0], DType.FLOAT32))
            return inner and apply("abs", inner)
        keyed, rest = key_side(expr.args[0], const(0))
        parts = summed(keyed), rest
        exact = all(max(map(abs, part.bounds)) < 2**23 for part in parts)
        if exact and "query" in rest.reads and keyed and "query" not in parts[0].reads:
            return apply("sub", *(cast(part, DType.FLOAT32) for part in parts))
        return None

    return rewrite(score, separated)


@functools.lru_cache(maxsize=1024)
def matrix_load(score: Expr) -> Expr | None:
    """A load of a plain matrix of queries by keys, which a kernel can fetch tile by tile ahead of its use."""
    for load in find(score, lambda expr: expr.op == "load" and not expr.dtype.is_int):
        if sorted(at.op for at in load.args if at.reads & {"query", "key"}) == ["key", "query"]:
            return load
    return None
