"""The forward-mode derivative of a core. With `dS` the tangent of the scores, and the row's maximum held constant:

dP    = P * dS                 or with no softmax, dS itself
d_sum = sum(dP)
d_out = factor * (dP V + P dV) - out * d_sum / row_sum        with no softmax, only the first term
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from .build import apply
from .derivatives import derivative, learned_loads
from .dtypes import DType
from .expr import SCORE, Expr, load

D_DOTS = load(-1, DType.FLOAT32, ())  # stands for dQ K^T + Q dK^T, which the kernel supplies


def score_tangent(score: Expr, slots: Mapping[int, int]) -> Expr:
    """`slots` gives, for each tensor that has a tangent, the slot of that tangent."""
    tangents = {x: load(slots[x.slot], x.dtype, x.args) for x in learned_loads(score) if x.slot in slots}
    terms = (apply("mul", derivative(score, x).over(1.0), d) for x, d in {SCORE: D_DOTS, **tangents}.items())
    return functools.reduce(functools.partial(apply, "add"), terms)
