"""Scores of the form that torch's fused attention takes: the dot product times a number, plus a bias."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from ..build import apply, negate, where
from ..dtypes import DType
from ..expr import SCORE, Expr, const
from ..policy import Policy
from ..recursion import recursive
from ..spec import Spec
from ..training import is_core, is_plain_mean
from .shifts import needs_true_max

_LOWEST_REPLACED = -1000.0  # a key whose score is replaced by more than this is not masked, but filled
_ZERO, _HIDDEN = const(0.0), const(-math.inf)


@dataclass(frozen=True)
class Affine:
    """`scale * dot + bias`, wherever the bias is not -inf.

    Where the program replaces a score, as `masked_fill` does, the bias is -inf, and the true score at most `ceiling`.
    """

    scale: float
    bias: Expr
    ceiling: float = -math.inf

    @property
    def is_plain(self) -> bool:
        return self.bias is _ZERO

    @functools.cached_property
    def is_causal(self) -> bool:
        """Whether query `i` sees just the keys up to `i`, and with no bias."""
        if self.bias.op != "where" or self.bias.args[1:] not in ((_ZERO, _HIDDEN), (_HIDDEN, _ZERO)):
            return False
        visible = self.bias.args[0] if self.bias.args[1] is _ZERO else negate(self.bias.args[0])
        return visible.op == "le" and [side.op for side in visible.args] == ["key", "query"]

    @property
    def is_native(self) -> bool:
        """Whether a kernel needs no bias for it, and every row sees a key."""
        return self.is_plain or (self.is_causal and self.ceiling == -math.inf)


@functools.lru_cache(maxsize=1024)
def affine_form(spec: Spec, policy: Policy) -> Affine | None:
    """That of the score, unless something else of the site is beyond torch's kernels."""
    if policy.batch_invariant or spec.dropout_mask or spec.residual or spec.latent or needs_true_max(spec):
        return None
    return _usable(spec.score)


def suits_sdpa_on_a_gpu(spec: Spec, policy: Policy) -> bool:
    """Given operands that one of its kernels takes."""
    form = affine_form(spec, policy)
    return bool(form and form.is_native) and is_plain_mean(spec) and (is_core(spec) or not spec.row_outputs)


def _usable(score: Expr) -> Affine | None:
    found = _affine(score)
    return found if found and 0 < found.scale < math.inf and found.ceiling <= _LOWEST_REPLACED else None


@recursive
def _affine(expr: Expr) -> Affine | None:
    if expr is SCORE:
        return Affine(1.0, _ZERO)
    sides = [n for n, arg in enumerate(expr.args) if "score" in arg.reads]
    if len(sides) != 1 or expr.dtype is not DType.FLOAT32 or not (inner := _affine(expr.args[sides[0]])):
        return None
    if expr.op == "where":
        condition, other = expr.args[0], expr.args[3 - sides[0]]
        bias = where(condition, *((inner.bias, _HIDDEN) if sides == [1] else (_HIDDEN, inner.bias)))
        return None if other.may_be_nan else Affine(inner.scale, bias, max(inner.ceiling, other.bounds[1]))
    if len(expr.args) != 2:
        return None
    other = expr.args[1 - sides[0]]
    if expr.op == "add" or (expr.op == "sub" and sides == [0]):
        most = other.bounds[1] if expr.op == "add" else -other.bounds[0]
        ceiling = inner.ceiling if inner.ceiling == -math.inf else inner.ceiling + most
        return Affine(inner.scale, apply(expr.op, inner.bias, other, dtype=DType.FLOAT32), ceiling)
    if (expr.op == "mul" or (expr.op == "div" and sides == [0])) and other.is_const and 0 < other.number < math.inf:
        factor = other.number if expr.op == "mul" else 1 / other.number
        return Affine(
            inner.scale * factor, apply(expr.op, inner.bias, other, dtype=DType.FLOAT32), inner.ceiling * factor
        )
    return None
