"""Forms of a score expression that a kernel evaluates faster."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from ..build import apply, cast, key_side, linear, rewrite, substitute, summed, where
from ..dtypes import DType
from ..expr import SCORE, Expr, const, find, load, node, walk
from ..recursion import recursive, remembering
from ..table import OPS
from .tiles import QUERIES


@recursive
def split_scale(score: Expr) -> tuple[Expr, float] | None:
    """`score` as an expression times a positive constant, where multiplying that by log2(e) is safe.

    It is unsafe where the score may hold a finite mask: `finfo.min` overflows, and -1e9 rounds away the
    difference from the row's maximum.
    """
    if score.op == "where" and "score" not in score.args[0].reads:
        condition, chosen, other = score.args
        hidden = const(-math.inf)
        if hidden in (chosen, other) and (inner := split_scale(other if chosen is hidden else chosen)):
            branches = (hidden, inner[0]) if chosen is hidden else (inner[0], hidden)
            return where(condition, *branches), inner[1]
    if score.op == "mul" and score.args[1].is_const and 0 < score.args[1].number < math.inf:
        inner = split_scale(score.args[0])
        return inner and (inner[0], inner[1] * score.args[1].number)
    return (_with_the_scale_outside(score) or (score, 1.0)) if _is_moderate(score) else None


def _with_the_scale_outside(score: Expr) -> tuple[Expr, float] | None:
    """`dots * scale + slope * distance` as `(dots + slope / scale * distance) * scale`, which is one multiply less."""
    if score.op not in ("add", "sub") or any(arg.op != "mul" or arg.dtype is not DType.FLOAT32 for arg in score.args):
        return None
    (dots, scale), (slope, distance) = score.args[0].args, sorted(score.args[1].args, key=lambda x: "key" in x.reads)
    if dots is not SCORE or not scale.is_const or not 2**-12 < scale.number < 2**12 or slope.reads & {"key", "score"}:
        return None
    return apply(score.op, dots, apply("mul", apply("mul", slope, 1 / scale.number), distance)), scale.number


@recursive
def is_proportional(score: Expr) -> bool:
    """Whether it is the dot product or else -inf, so that a positive factor may come before it or after."""
    if score.op == "where" and "score" not in score.args[0].reads:
        return all(map(is_proportional, score.args[1:]))
    return score in (SCORE, const(-math.inf))


@recursive
def _is_moderate(term: Expr) -> bool:
    """Whether it is too small to be a mask: a dot product, a small number, or ALiBi's slope times a distance."""
    if term is SCORE or max(map(abs, term.bounds)) < 2**16:
        return True
    if term.op in ("add", "sub"):
        return all(map(_is_moderate, term.args))
    if term.op == "mul":
        factor, keyed = sorted(term.args, key=lambda arg: bool(arg.reads & {"key", "score"}))
        distance = keyed.op == "cast" and keyed.args[0].dtype.is_int and "load" not in keyed.reads
        is_alibi = factor.op == "load" and not factor.reads & {"query", "key"} and distance and not _is_flag(keyed)
        return is_alibi or (_is_moderate(factor) and _is_moderate(keyed))
    return False


def _is_flag(expr: Expr) -> bool:
    return expr.bounds[1] - expr.bounds[0] <= 1


def separate_distances(score: Expr) -> Expr:
    """`float(key - query)` as `float(key) - float(query)`: a conversion for each row and column, not each score."""

    @recursive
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


def sign_of_key(expr: Expr) -> int:
    """In a distance that `separate_distances` wrote, if the key stands alone in it. Otherwise zero."""
    if expr.op != "sub" or expr.dtype is not DType.FLOAT32 or any(arg.op != "cast" for arg in expr.args):
        return 0
    keyed, rest = (arg.args[0] for arg in expr.args)
    if not all(x.dtype.is_int and max(map(abs, x.bounds)) < 2**23 for x in (keyed, rest)) or "key" in rest.reads:
        return 0
    return 1 if keyed.op == "key" else -1 if apply("mul", keyed, -1).op == "key" else 0


@functools.lru_cache(maxsize=1024)
def matrix_load(score: Expr) -> Expr | None:
    """A load of a plain matrix of queries by keys, which a kernel can fetch tile by tile ahead of its use."""
    for found in find(score, lambda expr: expr.op == "load" and not expr.dtype.is_int):
        if sorted(at.op for at in found.args if at.reads & {"query", "key"}) == ["key", "query"]:
            return found
    return None


def key_vectors(*scores: Expr, closed: Collection[Expr] = ()) -> list[Expr]:
    """The largest parts that load something and vary with the key alone, which every row of a tile shares."""
    return vectors_along("key", *scores, closed=closed)


def vectors_along(axis: str, *scores: Expr, closed: Collection[Expr] = ()) -> list[Expr]:
    def is_vector(expr: Expr) -> bool:
        return expr.reads & {"query", "key", "score", "load"} == {axis, "load"}

    vectors = set(filter(is_vector, walk(*scores))).difference(closed)
    return [expr for expr in walk(*scores, closed=vectors.union(closed)) if expr in vectors]


@functools.lru_cache(maxsize=1024)
@remembering()
def distance_function(score: Expr) -> Expr | None:
    """A costly part that depends on `key - query` alone, such as T5's bias, and so can be tabulated."""
    by_distance: dict[Expr, bool] = {}
    found = None
    for expr in walk(score):
        by_distance[expr] = _reads_only_distance(expr, by_distance)
        costly = expr.op == "load" or (expr.op in OPS and OPS[expr.op].costly)
        if costly and by_distance[expr] and expr.dtype.is_float and {"query", "key"} <= expr.reads:
            found = expr if found is None or found in walk(expr) else found
    return found


@remembering()
def reads_only_distance(root: Expr) -> bool:
    known: dict[Expr, bool] = {}
    for expr in walk(root):
        known[expr] = _reads_only_distance(expr, known)
    return known[root]


def _reads_only_distance(expr: Expr, known: dict[Expr, bool]) -> bool:
    if expr.op in ("add", "sub", "mul", "le", "lt", "eq") and expr.args[0].dtype.is_int:
        terms = linear(node("sub", DType.INT64, expr.args) if expr.dtype is DType.BOOL else expr)[0]
        if expr not in terms:
            drift = sum(factor for atom, factor in terms.items() if atom.op in ("query", "key"))
            return drift == 0 and all(known[atom] for atom in terms if atom.op not in ("query", "key"))
    return expr.op not in ("query", "key", "score") and all(known[arg] for arg in expr.args)


def with_distance_table(expr: Expr, function: Expr | None, slot: int) -> Expr:
    """`function` as a load from a table shaped (batch, head, group, distance)."""
    if function is None:
        return expr
    leaves = {leaf.op: leaf for leaf in walk(function)}
    distance = apply("add", apply("sub", leaves["key"], leaves["query"]), apply("sub", QUERIES, 1))
    outer = [leaves.get(axis, const(0)) for axis in ("batch", "head", "group")]
    return substitute(expr, {function: load(slot, DType.FLOAT32, [*outer, distance])})
