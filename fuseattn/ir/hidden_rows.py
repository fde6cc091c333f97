"""Takes the rows that a finite mask hides wholly out of a kernel's work.

Such a row averages all values, so its tile of queries could skip no key. Left padding makes many. With the mean at
hand, the mask can be one of -inf, and a row whose sum is zero takes the mean.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from .analysis.masks import find_mask, hides_keys_alike, without_mask
from .analysis.shifts import needs_true_max
from .build import apply, substitute, where
from .dtypes import DType
from .expr import ROW_SUM, WEIGHTED, const, index, joined_by, load
from .spec import Spec


@functools.lru_cache(maxsize=1024)
def with_mean_of_values(spec: Spec, slot: int) -> Spec | None:
    """The slot holds the mean over the keys, shaped (batch, head, feature). None if the result would be another."""
    if spec.dropout_mask or spec.row_outputs or spec.latent or spec.operands[2] or needs_true_max(spec):
        return None
    if "row_max" in spec.output.reads or not hides_keys_alike(spec.score):
        return None
    mean = load(slot, DType.FLOAT32, map(index, ("batch", "head", "feature")))
    averaged = substitute(spec.output, {WEIGHTED: mean, ROW_SUM: const(1.0)})
    score = where(find_mask(spec.score).keep, without_mask(spec.score), -math.inf)
    return replace(spec, score=score, output=where(apply("eq", ROW_SUM, 0.0), averaged, spec.output))


def may_hide_rows_by_padding(spec: Spec) -> bool:
    """Whether data hides other keys in each sequence, beside a causal mask or the like."""
    conditions = [x.reads for x in joined_by("logical_and", find_mask(spec.score).keep)]
    pads = any({"load", "key"} <= reads and "query" not in reads and reads & {"batch", "head"} for reads in conditions)
    return pads and any("query" in reads for reads in conditions)
