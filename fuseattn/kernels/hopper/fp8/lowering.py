"""A site as the FP8 kernel runs it: operands that are stored in FP8 stay as they are, and their scales move."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ....ir.analysis.rows import as_stored
from ....ir.build import apply, cast, substitute
from ....ir.dtypes import DType
from ....ir.expr import SCORE, WEIGHTED, Expr, const
from ....ir.spec import Spec

ONE = const(1.0)


@dataclass(frozen=True)
class Coded:
    spec: Spec  # its operands are what is to be quantised
    loads: tuple[Expr | None, ...]  # of Q, K and V, where they are quantised already
    row_scale: Expr  # of the dot products
    value_scale: Expr | None  # where it differs from key to key, and so must multiply the weights

    @property
    def rotates(self) -> bool:
        """A rotation would need both Q and K to be rounded afresh."""
        return not any(self.loads[:2])


def stored_codes(row: Expr | None) -> tuple[Expr, Expr] | None:
    found = as_stored(row) if row else None
    return found if found and found[0].dtype is DType.FLOAT8_E4M3 else None


@functools.lru_cache(maxsize=1024)
def coded(spec: Spec) -> Coded:
    stored = [stored_codes(row) for row in spec.operands]
    q, k, v = (
        cast(found[0], DType.FLOAT32) if found else row for found, row in zip(stored, spec.operands, strict=True)
    )
    q_scale, k_scale, v_scale = (found[1] if found else ONE for found in stored)
    score, output = spec.score, spec.output
    if "key" in k_scale.reads:
        score, k_scale = substitute(score, {SCORE: apply("mul", SCORE, k_scale)}), ONE
    if "key" not in v_scale.reads:
        output = substitute(output, {WEIGHTED: apply("mul", WEIGHTED, v_scale)})
    return Coded(
        replace(spec, score=score, output=output, operands=(q, k, v)),
        tuple(found[0] if found else None for found in stored),
        apply("mul", q_scale, k_scale),
        v_scale if "key" in v_scale.reads else None,
    )
