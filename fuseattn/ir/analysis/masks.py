"""Finds the mask inside a score expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..build import all_of, apply, negate, substitute
from ..dtypes import DType, Interval
from ..expr import FALSE, SCORE, TRUE, Expr, const, find, joined_by, walk
from ..recursion import recursive
from ..table import OPS

# A finite constant at or below this hides a key, provided that the row has a visible one.
HIDDEN = -(2.0**29)
HIDDEN_IN_FLOAT16 = -60000.0
_ORDINARY_DOTS = (-256.0, 256.0)
# For cuDNN, torch turns a boolean mask into float16's lowest number in any dtype, so bfloat16's rounding of it counts.
_FLOAT16_MIN = (const(-65504.0), const(-65504.0, DType.BFLOAT16))


@dataclass(frozen=True)
class Mask:
    keep: Expr  # false where a key has no weight, unless its whole row is hidden
    full: Expr  # true where the mask leaves the score as it is
    # Under a finite mask such as `finfo.min`, a row that hides every key averages them all, so it can skip none.
    # `anchor` is true at keys that are certainly visible: a row with one may skip. None for a mask of -inf.
    anchor: Expr | None

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.keep, self.full) if self.anchor is None else (self.keep, self.full, self.anchor)


def find_mask(score: Expr) -> Mask:
    return _separate(score)[0]


def without_mask(score: Expr) -> Expr:
    """The score wherever its mask's `full` holds."""
    return _separate(score)[1]


def hides_keys_alike(score: Expr) -> bool:
    """Whether all hidden keys get one finite score: by replacement, or in a sum that rounds their own away."""
    mask, scores = find_mask(score), {found.scores for found in _hiding_conditions(score, hiding_threshold(score))}
    is_constant = len(scores) == 1 and all(-math.inf < least == most for least, most in scores)
    return is_constant and mask.anchor is mask.keep is mask.full


def hiding_threshold(score: Expr) -> float:
    in_float16 = any(expr.dtype is DType.FLOAT16 or expr in _FLOAT16_MIN for expr in walk(score))
    return HIDDEN_IN_FLOAT16 if in_float16 else HIDDEN


@functools.lru_cache(maxsize=1024)
def _separate(score: Expr) -> tuple[Mask, Expr]:
    """The mask, and the score without it."""
    keep, unmasked, ceilings = TRUE, score, []
    threshold = hiding_threshold(score)
    for visible, given_visible, (_, ceiling) in _hiding_conditions(score, threshold):
        unmasked = given_visible
        keep = all_of(keep, visible)
        ceilings.append(ceiling)
    full = keep
    offset = substitute(unmasked, {SCORE: const(0.0)})
    # A loaded tensor that is added may be a mask too. One with a matrix for each head is assumed to be a bias.
    for term in _addends(unmasked):
        if _may_be_loaded_mask(term):
            keep = all_of(keep, negate(apply("le", term, threshold)))
            full = all_of(full, apply("eq", term, 0.0))
            unmasked = _without_addend(unmasked, term)
            ceilings.append(threshold)
    if all(ceiling == -math.inf for ceiling in ceilings):
        return Mask(keep, full, None), unmasked
    if _may_hide_by_itself(unmasked, threshold):
        return Mask(keep, full, FALSE), unmasked
    if offset.bounds[0] > threshold / 4:
        return Mask(keep, full, keep), unmasked
    return Mask(keep, full, all_of(keep, apply("lt", threshold / 4, offset))), unmasked


class _Hiding(NamedTuple):
    visible: Expr  # a condition that visible keys meet
    score: Expr  # given that, and all earlier such conditions
    scores: Interval  # of the keys that fail it


def _hiding_conditions(score: Expr, threshold: float) -> Iterator[_Hiding]:
    """Outermost first. A condition that hides nothing is tried only once."""
    harmless: set[Expr] = set()
    while True:
        for choice in reversed(find(score, lambda expr: expr.op == "where" and "score" not in expr.args[0].reads)):
            if (condition := choice.args[0]) not in harmless and (found := _hiding_by(condition, score, threshold)):
                break
            harmless.add(condition)
        else:
            return
        yield found
        score = found.score


def _hiding_by(condition: Expr, score: Expr, threshold: float) -> _Hiding | None:
    small = (threshold / 16, -threshold / 16)
    for hidden_when in (False, True):
        scores = _bounds_given(substitute(score, {condition: const(hidden_when)}), small, small)
        if scores[1] <= threshold:
            visible = negate(condition) if hidden_when else condition
            return _Hiding(visible, substitute(score, {condition: const(not hidden_when)}), scores)
    return None


def _bounds_given(root: Expr, dots: Interval, loaded: Interval) -> Interval:
    """Bounds, assuming that dot products and loaded floats lie in these ranges. Integers and booleans keep theirs."""
    bounds: dict[Expr, Interval] = {}
    for expr in walk(root):
        if not expr.dtype.is_float:
            bounds[expr] = expr.bounds
        elif expr.op in OPS:
            bounds[expr] = OPS[expr.op].interval(expr.dtype, [bounds[arg] for arg in expr.args])
        else:
            bounds[expr] = dots if expr is SCORE else loaded if expr.op == "load" else expr.bounds
    return bounds[root]


def _may_hide_by_itself(unmasked: Expr, threshold: float) -> bool:
    """Whether the dot product can hide its own key, as under `masked_fill(scores < 0, -inf)`."""
    terms = (term for term in _addends(unmasked) if "score" in term.reads)
    return any(_bounds_given(term, _ORDINARY_DOTS, (1.0, 1.0))[0] <= threshold / 4 for term in terms)


def _addends(expr: Expr) -> list[Expr]:
    return joined_by("add", expr)


@recursive
def _without_addend(expr: Expr, term: Expr) -> Expr:
    if expr is term:
        return const(0.0)
    if expr.op != "add":
        return expr
    return apply("add", *(_without_addend(arg, term) for arg in expr.args), dtype=expr.dtype)


def _may_be_loaded_mask(term: Expr) -> bool:
    loads = find(term, lambda expr: expr.op == "load" and "key" in expr.reads)
    matrix_per_head = "query" in term.reads and bool(term.reads & {"head", "group"})
    return bool(loads) and term.bounds[0] == -math.inf and "score" not in term.reads and not matrix_per_head
