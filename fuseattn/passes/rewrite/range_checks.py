"""Fails where eager would for an index that is out of range. The kernels only clamp it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ...ir.build import any_of, apply, where
from ...ir.dtypes import DType
from ...ir.expr import ROW_MAX, SCORE, WEIGHTED, Expr, operation_count
from ...ir.policy import Policy
from ...ir.spec import MAX_NODES, Spec
from ...ir.text import spec_text
from ...torch_private.operators import assert_async
from ..index.axes import Axes
from ..index.builder import ExprBuilder, RangeCheck, loaded_values
from ..index.lowering import Lowering, Slots
from ..index.maps import Index, Indexer, Position, Variable, until_settled, variables_in
from ..index.pointwise import Unsupported
from ..match.result import Attention
from ..sharding.placements import distributed
from ..sharding.shards import Sharding
from ..trace.refusal import too_large
from ..trace.sizes import Sizes, product, quotient
from ..trace.values import BOUNDARY, Size, Value
from .emit import Emitter
from .local_tensors import unwrapped

aten = torch.ops.aten
_MAX_BUILT = 2**16  # so many indices are cheaper to build than to launch a kernel for
_HEAD_SIZE = 16  # the least that a kernel computes


def emit_check(emit: Emitter, check: RangeCheck, attention: Attention, followed: Collection[Value]) -> fx.Node:
    """`followed` holds the values that the site computes in its kernel."""
    if not _is_matrix(check, attention):
        indices = emit.value(check.indices)
        if distributed(check.indices) is not None:  # each rank checks its own
            indices = unwrapped(emit, check.indices, Sharding())
        valid = _emit_comparison(emit, check, indices, indices)
    elif scan := _scan_of(check, attention.indexer.sizes, followed):
        valid = _emit_scan(emit, scan, check.indices.fake.device)
    else:  # a stored matrix needs no second one beside it
        extremes = (emit.call(reduce, emit.value(check.indices)) for reduce in (aten.amin.default, aten.amax.default))
        valid = _emit_comparison(emit, check, *extremes)
    what = "keys or values" if check.of_operand else "mask or bias"
    return emit.call(assert_async, valid, f"index out of range in an attention's {what}")


def _is_matrix(check: RangeCheck, attention: Attention) -> bool:
    """Whether the indices may be as many as queries by keys, at this call or another."""
    count, axes = product(check.indices.shape), attention.axes
    if check.of_operand or distributed(check.indices) is not None or (isinstance(count, int) and count <= _MAX_BUILT):
        return False
    sizes = attention.indexer.sizes
    heads = product(map(axes.size, ("batch", "head", "group")))
    if axes.size("query") == 1:  # a decode step has no time for another launch
        return sizes.example(count) > sizes.example(heads * axes.size("key"))
    return all(quotient(heads * axes.size(name), count) is None for name in ("query", "key"))


def _emit_comparison(emit: Emitter, check: RangeCheck, least: fx.Node, greatest: fx.Node) -> fx.Node:
    above = emit.call(aten.ge.Scalar, least, emit.size(check.low))
    below = emit.call(aten.lt.Scalar, greatest, emit.size(check.size))
    return emit.call(aten.all.default, emit.call(aten.logical_and.default, above, below))


@dataclass(frozen=True)
class _Scan:
    """An attention over zeros whose score is one where an index is out of range, so that `row_max` reports it.

    It computes the indices tile by tile, as the site does, on any device.
    """

    spec: Spec
    axes: Axes
    slots: Slots


class _IndexBuilder(ExprBuilder):
    """Follows just what the site followed, and so loads just what the site loads."""

    def __init__(self, indexer: Indexer, followed: Collection[Value]) -> None:
        super().__init__(indexer, crosses_subgraphs=any(value.name == BOUNDARY for value in followed))
        self._followed = followed

    def _build(self, value: Value, index: Index) -> Expr:
        if value in self._followed:
            with contextlib.suppress(Unsupported):
                return self._follow(value, index)
        return self.loaded(value, index)


def _scan_of(check: RangeCheck, sizes: Sizes, followed: Collection[Value]) -> _Scan | None:
    """Over all the indices, since eager also refuses those that the site does not read. None if they are stored."""
    indexer = Indexer(sizes)

    def attempt() -> tuple[Index, Expr]:
        index = tuple(indexer.axis(f"axis{n}", size) for n, size in enumerate(check.indices.shape))
        return index, _IndexBuilder(indexer, followed).build(check.indices, index)

    index, built = until_settled(attempt)
    variables = variables_in(index)
    is_stored = built.op == "load" and built.value_as(Value).memory is check.indices.memory
    if len(variables) < 2 or is_stored or any(distributed(value) is not None for value in loaded_values(built)):
        return None
    low, size = (indexer.expr(Position(offset=limit)) for limit in (check.low, check.size))
    outside = any_of(apply("lt", built, low), apply("le", size, built))
    axes = _axes_for(variables, sizes)
    lower = Lowering(sizes, axes)
    spec = Spec(lower(apply("add", SCORE, where(outside, 1.0, 0.0))), WEIGHTED, DType.FLOAT16, row_outputs=(ROW_MAX,))
    if operation_count(*spec.roots) > MAX_NODES:
        raise too_large()
    return _Scan(spec, axes, lower.slots)


def _axes_for(variables: Sequence[Variable], sizes: Sizes) -> Axes:
    """The keys take about the square root of the count, which keeps the scan's operands and results small."""

    def extent(variable: Variable) -> int:
        """A dynamic size may grow, however small the example's is."""
        return sizes.example(variable.size) * (1 if isinstance(variable.size, int) else _MAX_BUILT)

    rest = sorted(variables, key=extent)
    keys, total = [rest.pop()], math.prod(map(extent, variables))
    while len(rest) > 1 and math.prod(map(extent, (*keys, rest[-1]))) ** 2 <= total:
        keys.append(rest.pop())
    return Axes(batch=(), head=rest[:-1], group=(), query=rest[-1:], key=keys, feature=(), summed=())


def _emit_scan(emit: Emitter, scan: _Scan, device: torch.device) -> fx.Node:
    def zeros(heads: Size, length: Size) -> fx.Node:
        shape = emit.shape([1, heads, 1, length, _HEAD_SIZE])
        return emit.call(aten.zeros.default, shape, dtype=torch.float16, device=device)

    def constant(value: Value) -> fx.Node:
        node = emit.call(aten.detach.default, emit.value(value))
        return node if value.fake.device == device else emit.call(aten._to_copy.default, node, device=device)

    queries, keys = zeros(scan.axes.size("head"), scan.axes.size("query")), zeros(1, scan.axes.size("key"))
    captured = [*map(constant, scan.slots.tensors)], emit.shape(scan.slots.scalars)
    text = spec_text(scan.spec, Policy(uncalibrated=True))  # it has no matmul worth timing
    results = emit.call(torch.ops.fuseattn.attention.default, queries, keys, keys, *captured, text)
    return emit.call(aten.all.default, emit.call(aten.lt.Scalar, emit.item(results, 1), 0.5))
