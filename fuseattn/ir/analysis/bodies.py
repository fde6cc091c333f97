"""A score as the forward kernels evaluate it. The cost model and the code generator must agree on what that holds."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..build import apply, negate, where
from ..expr import Expr, const, index
from ..spec import Spec
from ..weights import as_computed
from .masks import without_mask
from .scores import distance_function, key_vectors, separate_distances, split_scale, with_distance_table
from .separable import loaded_conditions, set_apart
from .tiles import KEYS


class Body(NamedTuple):
    score: Expr
    scale: float | None  # a positive factor that it leaves out, to join log2(e) in the exponent


class HopperBodies(NamedTuple):
    masked: Body
    unmasked: Body
    decided: list[Expr]  # the conditions that come as words of bits
    vectors: list[Expr]  # the parts that the loader can compute once for each key, most useful first


def body_of(spec: Spec, is_masked: bool, half: bool, needs_bounds_check: bool, table_slot: int) -> Body:
    """For a partly masked tile, or a full one."""
    score = spec.score if is_masked else without_mask(spec.score)
    score, scale = (half and spec.has_softmax and split_scale(score)) or (score, None)
    score = with_distance_table(score, distance_function(spec.score), table_slot)
    score = separate_distances(score) if half else score
    return Body(as_computed(_hidden_past_the_end(score) if is_masked and needs_bounds_check else score), scale)


@functools.lru_cache(maxsize=1024)
def hopper_bodies(spec: Spec, needs_bounds_check: bool, table_slot: int) -> HopperBodies:
    masked, unmasked = (body_of(spec, is_masked, True, needs_bounds_check, table_slot) for is_masked in (True, False))
    masked = masked._replace(score=set_apart(masked.score))
    decided = loaded_conditions(masked.score)
    always = key_vectors(*filter(None, (spec.dropout_mask, unmasked.score)))
    return HopperBodies(masked, unmasked, decided, [*dict.fromkeys(always + key_vectors(masked.score, closed=decided))])


def _hidden_past_the_end(score: Expr) -> Expr:
    """In the form in which the condition joins that of a mask of -inf."""
    if score.op == "where" and score.args[1] is const(-math.inf):
        score = where(negate(score.args[0]), score.args[2], -math.inf)
    return where(apply("lt", index("key"), KEYS), score, -math.inf)
