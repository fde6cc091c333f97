"""Weights with no softmax, such as `sigmoid(dot)` or `dot * decay`.

Their spec's score is `where(visible, weight(w), -inf)`, so that masks and tiles are found as for a softmax. A visible
key weighs `w`, which may be negative, and a hidden one zero. No maximum is subtracted, and `row_sum` is the sum of `w`.
"""

from __future__ import annotations

import functools
import math

from .build import where
from .expr import Expr, const, walk
from .recursion import recursive
from .table import WEIGHT


@functools.lru_cache(maxsize=1024)
def has_softmax(score: Expr) -> bool:
    return all(expr.op != WEIGHT for expr in walk(score))


@recursive
def weights_of(score: Expr) -> Expr:
    """Of a score that has no softmax."""
    if score.op == "where":
        return where(score.args[0], *map(weights_of, score.args[1:]))
    return const(0.0) if score is const(-math.inf) else score.args[0] if score.op == WEIGHT else score


def as_computed(score: Expr) -> Expr:
    """What a kernel computes for each key: the score for its softmax, or else the weight itself."""
    return score if has_softmax(score) else weights_of(score)
