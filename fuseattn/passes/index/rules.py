"""Operators whose element depends on its position: ranges, fills, triangles, concatenations and padding."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

import torch

from ...ir.build import all_of, apply, cast, where
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ..trace.values import Size, Value, size_of
from .maps import ZERO, Index, Indexer, Position, clamped
from .pointwise import Unsupported, converted
from .protocol import Builder
from .views import replaced


def _arange(builder: Builder, value: Value, index: Index) -> Expr:
    start, step = (
        builder.argument(value.named.get(name, default), ()) for name, default in (("start", 0), ("step", 1))
    )
    count = builder.indexer.expr(index[0])
    if not value.dtype.is_floating_point:
        if start.dtype.is_float or step.dtype.is_float:
            raise Unsupported
        return converted(apply("add", apply("mul", count, step), start), value.dtype)
    if not _is_exact_range(value):
        if value.fake.device.type == "cpu":
            raise Unsupported  # its roundings depend on the width of the CPU's vectors, and on its threads
        return converted(apply("fma", *(cast(x, DType.FLOAT32) for x in (count, step, start))), value.dtype)
    if start.dtype.is_float or step.dtype.is_float:
        start, step, count = (cast(x, DType.FLOAT32) for x in (start, step, count))
    return converted(apply("add", apply("mul", count, step), start), value.dtype)


def _is_exact_range(value: Value) -> bool:
    """Whether a range's type holds each of its numbers, and each multiple of its step, with no rounding."""
    start, step, (length,) = value.named.get("start", 0), value.named.get("step", 1), value.shape
    if not all(isinstance(number, (int, float)) for number in (start, step, length)):
        return False
    denominator = max(Fraction(start).denominator, Fraction(step).denominator)
    limits = torch.finfo(value.dtype)
    largest = (abs(start) + abs(step) * (length - 1)) * denominator
    return largest <= 2 / limits.eps and denominator * limits.tiny <= 1


def _filled(number: int | str) -> Callable[[Builder, Value, Index], Expr]:
    return lambda builder, value, _: builder.number(value.named[number] if isinstance(number, str) else number, value)


def _eye(builder: Builder, value: Value, index: Index) -> Expr:
    return converted(apply("eq", *map(builder.indexer.expr, index)), value.dtype)


def _triangle(builder: Builder, value: Value, index: Index) -> Expr:
    column, edge = map(builder.indexer.expr, (index[-1], index[-2] + size_of(value.named["diagonal"])))
    inside = apply("le", column, edge) if value.name == "tril" else apply("le", edge, column)
    return where(inside, builder.build(value.inputs[0], index), builder.number(0, value))


def _joined(builder: Builder, value: Value, index: Index) -> Expr:
    axis, stacks = value.named["dim"] % len(index), value.name == "stack"

    def piece(source: Value) -> tuple[Size, Callable[[Position], Expr]]:
        def element(at: Position) -> Expr:
            return converted(builder.build(source, replaced(index, axis, *([] if stacks else [at]))), value.dtype)

        return 1 if stacks else 0 if source.shape == (0,) else source.shape[axis], element

    return _piecewise(builder.indexer, [piece(source) for source in value.named["tensors"]], index[axis])


def _padded(builder: Builder, value: Value, index: Index, done: int = 0) -> Expr:
    source, widths = value.inputs[0], [size_of(width) for width in value.named["pad"]]
    if 2 * done == len(widths):
        return builder.build(source, index)
    axis, (before, after) = len(index) - 1 - done, widths[2 * done : 2 * done + 2]
    if not all(builder.indexer.sizes.assume_at_most(0, width) for width in (before, after)):
        raise Unsupported
    fill = builder.number(value.named["value"], value)
    inside = (source.shape[axis], lambda at: _padded(builder, value, replaced(index, axis, at), done + 1))
    return _piecewise(builder.indexer, [(before, lambda _: fill), inside, (after, lambda _: fill)], index[axis])


def _assigned(builder: Builder, value: Value, index: Index) -> Expr:
    """`x[mask] = number`."""
    masks = [(axis, mask) for axis, mask in enumerate(value.named["indices"]) if mask is not None]
    fill = value.named["values"]
    if len(masks) != 1 or masks[0][1].dtype != torch.bool or value.named["accumulate"] or set(fill.shape) - {1}:
        raise Unsupported
    ((axis, mask),) = masks
    chosen = all_of(builder.build(mask, index[axis : axis + len(mask.shape)]))
    number = converted(builder.build(fill, (ZERO,) * len(fill.shape)), value.dtype)
    return where(chosen, number, builder.build(value.named["self"], index))


def _fill(builder: Builder, value: Value, index: Index) -> Expr:
    return converted(builder.argument(value.named["value"], index), value.dtype)


RULES: dict[str, Callable[[Builder, Value, Index], Expr]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _filled("fill_value")),
    **dict.fromkeys(("tril", "triu"), _triangle),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("index_put", "_index_put_impl"), _assigned),
    "scalar_tensor": _filled("s"),
    "fill": _fill,
    "arange": _arange,
    "eye": _eye,
    "constant_pad_nd": _padded,
}


def _piecewise(indexer: Indexer, pieces: list[tuple[Size, Callable[[Position], Expr]]], at: Position) -> Expr:
    """Chooses by position among pieces of given lengths, laid end to end."""
    start: Size = 0
    reachable: list[tuple[Size, Size, Callable[[Position], Expr]]] = []
    limits = indexer.limits(at)
    for length, piece in pieces:
        at_most = indexer.sizes.at_most
        if length != 0 and not (limits and (at_most(limits[1], start - 1) or at_most(start + length, limits[0]))):
            reachable.append((start, length, piece))
        start += length
    if len(reachable) == 1:
        return reachable[0][2](at + -reachable[0][0])
    result = None
    for start, length, piece in reversed(reachable):
        inside, end = indexer.expr(at + -start), indexer.expr(Position(offset=length))
        expr = piece(indexer.position(clamped(inside, end)))
        result = expr if result is None else where(apply("lt", inside, end), expr, result)
    if result is None:
        raise Unsupported
    return result
