"""The specs of a part of an attention: some of its queries, heads or keys."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from .analysis.masks import find_mask, hiding_threshold
from .build import any_of, apply, negate, rewrite, where
from .dtypes import DType
from .expr import WEIGHTED, Expr, index, load, scalar
from .spec import Spec
from .table import WEIGHT


@functools.lru_cache(maxsize=1024)
def within(spec: Spec, axis: str, slot: int) -> Spec:
    """Over an axis from the position that a scalar gives. So all parts share a kernel."""
    start, done = scalar(slot, positive=False), dict[Expr, Expr]()

    def moved(root: Expr) -> Expr:
        return rewrite(root, lambda leaf: apply("add", leaf, start) if leaf.op == axis else None, done)

    roots = {"score": moved(spec.score), "output": moved(spec.output), "row_outputs": (*map(moved, spec.row_outputs),)}
    return replace(spec, **roots, dropout_mask=spec.dropout_mask and moved(spec.dropout_mask))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def unnormalised(core: Spec) -> Spec:
    """Its results are the state of `reduction.py`, which merges with those of other keys."""
    return replace(core, output=WEIGHTED, dtype=DType.FLOAT32, layout=(0, 1, 2, 3, 4))


@functools.lru_cache(maxsize=1024)
def given_statistics(core: Spec, slot: int) -> Spec:
    """The weights of a softmax over further keys, as a core with no softmax.

    The slot holds each row's maximum, and the next one its `row_factor`. A softmax's own backward pass would not do:
    it may take a row's statistics anew from the keys that it is given.
    """
    row = [*map(index, ("batch", "head", "group", "query"))]
    row_max, factor = (load(at, DType.FLOAT32, row) for at in (slot, slot + 1))
    weight = apply("mul", apply("exp", apply("sub", core.score, row_max)), factor)
    mask = find_mask(core.score)
    hides_every_key = negate(apply("lt", hiding_threshold(core.score) / 4, row_max))
    visible = mask.keep if mask.anchor is None else any_of(mask.keep, hides_every_key)
    return replace(core, score=where(visible, apply(WEIGHT, weight), -math.inf), output=WEIGHTED, any_shift=False)
