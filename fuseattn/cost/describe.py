"""What the roofline needs to know about a spec."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from ..ir.analysis.bodies import hopper_bodies
from ..ir.analysis.masks import find_mask, without_mask
from ..ir.analysis.rows import aligned_load, as_scaled_blocks, as_stored, pieces
from ..ir.analysis.scores import distance_function, matrix_load, with_distance_table
from ..ir.analysis.separable import varies_within_a_tile
from ..ir.analysis.shifts import needs_true_max
from ..ir.analysis.tiles import key_ranges
from ..ir.dtypes import TORCH_DTYPES, DType
from ..ir.evaluate import fold
from ..ir.expr import Expr, joined_by, walk
from ..ir.policy import Policy
from ..ir.spec import Spec
from ..ir.table import OPS, WEIGHT
from ..ir.training import is_core
from .problem import Problem, RowWork, ceil_div

_SAMPLES = 16
_SPECIAL_FUNCTION = 4  # its cost in ordinary operations


def describe(
    spec: Spec, policy: Policy, q_shape: Sequence[int], v_shape: Sequence[int], itemsize: int, scalars: Sequence[int]
) -> Problem:
    problem = _describe(spec, tuple(q_shape), tuple(v_shape), itemsize, tuple(scalars))
    fp8 = policy.fp8 and spec.has_softmax and spec.dropout_mask is None
    return replace(problem, batch_invariant=policy.batch_invariant, fp8=fp8)


@functools.lru_cache(maxsize=4096)
def _describe(
    spec: Spec, q_shape: tuple[int, ...], v_shape: tuple[int, ...], itemsize: int, scalars: tuple[int, ...]
) -> Problem:
    batch, heads, group, queries, key_size = q_shape
    keys, value_size = v_shape[3:]
    mask = find_mask(spec.score)
    masked, unmasked = (
        with_distance_table(e, distance_function(spec.score), slot=-1) for e in (spec.score, without_mask(spec.score))
    )
    dropout = [] if spec.dropout_mask is None else [spec.dropout_mask]
    per_score = [e for e in walk(unmasked, *dropout) if e.args and ("score" in e.reads or {"query", "key"} <= e.reads)]
    loads = [expr for expr in walk(masked, *dropout) if expr.op == "load" and varies_within_a_tile(expr)]
    matrix = matrix_load(spec.score)
    return Problem(
        batch * heads,
        group,
        queries,
        keys,
        key_size - value_size * spec.latent,
        value_size,
        itemsize,
        density=_density(spec, queries, keys, scalars),
        masked_by_data="load" in mask.keep.reads,
        rows_masked_by_data=any(expr.op == "load" and "query" in expr.reads for expr in walk(mask.keep)),
        packs_documents=2 * queries > keys and any(map(_compares_labels, joined_by("logical_and", mask.keep))),
        unequal_sequences=unequal_sequences(spec, batch, heads),
        packable=not any("group" in expr.reads for expr in mask.roots),
        score_operations=sum(map(_cost, per_score)),
        score_loads=sum("query" in expr.reads for expr in loads),
        key_loads=sum("query" not in expr.reads for expr in loads),
        key_vectors=max(len(hopper_bodies(spec, is_ragged, -1).vectors) for is_ragged in (False, True)),
        latent=spec.latent,
        staged_itemsize=TORCH_DTYPES[matrix.dtype].itemsize if matrix else 0,
        has_softmax=spec.has_softmax,
        exact_softmax=needs_true_max(spec) or bool(dropout),
        has_headroom=spec.dtype is DType.BFLOAT16 and not is_core(spec),
        on_queries=_row_work(spec.operands[0], key_size),
        on_keys=_row_work(spec.operands[1], key_size - value_size * spec.latent),
        on_values=_row_work(spec.operands[2], value_size),
        on_result=_row_work(spec.output, value_size) if "feature" in spec.output.reads else None,
    )


def unequal_sequences(spec: Spec, batch: int, heads: int) -> int:
    """How many there are, if data may give each another number of keys. A batch with one KV head lies along "head"."""
    reads = find_mask(spec.score).keep.reads
    return 0 if "load" not in reads else batch * heads if "head" in reads else batch * ("batch" in reads)


def _compares_labels(condition: Expr) -> bool:
    sides = {side.reads & {"load", "query", "key"} for side in condition.args}
    return condition.op == "eq" and sides == {frozenset({"load", "query"}), frozenset({"load", "key"})}


def _cost(expr: Expr) -> int:
    if expr.op in ("add", "cast") and expr.reads == {"query", "key"}:  # a distance: a constant from a row's first
        return 0
    return _SPECIAL_FUNCTION if expr.op in OPS and OPS[expr.op].costly else int(expr.op != WEIGHT)


def _row_work(row: Expr | None, size: int) -> RowWork | None:
    if row is None:
        return None
    gathers = any(expr.op == "load" and any("load" in at.reads for at in expr.args) for expr in walk(row))
    blocks = as_scaled_blocks(row, size)
    stored_itemsize = TORCH_DTYPES[blocks.load.dtype].itemsize if blocks else 0
    if stored := as_stored(row):
        dtype = stored[0].dtype
        return RowWork(
            operations=1,
            loaded_bytes=TORCH_DTYPES[dtype].itemsize,
            stored=True,
            gathers=gathers,
            aligned=bool(aligned_load(row)),
            stored_itemsize=stored_itemsize,
            is_e4m3=dtype is DType.FLOAT8_E4M3,
        )
    parts = pieces(row, size)
    varying = [expr for expr in walk(*parts or [row]) if expr.args and expr.reads & {"feature", "weighted"}]
    operations = sum(_cost(expr) for expr in varying if expr.dtype.is_float or not parts)
    loaded = sum(TORCH_DTYPES[expr.dtype].itemsize for expr in varying if expr.op == "load")
    count = len(parts or [row])
    each = ceil_div(operations, count), ceil_div(loaded, count)
    return RowWork(*each, scattered=not parts, gathers=gathers, stored_itemsize=stored_itemsize)


def _density(spec: Spec, queries: int, keys: int, scalars: Sequence[int]) -> float:
    """The share of keys that a sample of queries visits. What depends on data counts as visited."""
    start, stop = key_ranges(find_mask(spec.score)).visit
    if any(expr.op == "load" or expr.dtype.is_float for expr in walk(start, stop)):
        return 1.0
    leaves = {"batch": 0, "head": 0, "group": 0, "queries": queries, "keys": keys}
    rows = {(2 * n + 1) * queries // (2 * _SAMPLES) for n in range(_SAMPLES)}
    visited = 0
    for row in rows:
        first, last = (fold(end, leaves | {"first_query": row, "last_query": row}, scalars) for end in (start, stop))
        visited += max(1, last - first)
    return visited / len(rows) / keys
