"""Prints a spec's expressions as the source of Triton functions. Needs no Triton itself.

Every function takes `captured`, a flat tuple: the numbers of queries, keys and features, then the spec's scalars,
then each tensor followed by its strides. Only numbers and names from the operation table reach the text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir.build import apply
from ..ir.dtypes import DType
from ..ir.expr import Expr, const, walk
from ..ir.masks import Mask, find_mask, without_mask
from ..ir.scores import separate_distances, split_scale
from ..ir.spec import Spec
from ..ir.table import OPS
from ..ir.tiles import RowBounds, key_ranges

_SIZES = ("queries", "keys", "features")
_LEAVES = {"score": "tile[0]", "batch": "at[0]", "head": "at[1]", "group": "at[2]"} | {
    n: f"captured[{i}]" for i, n in enumerate(_SIZES)
}
_IN_RANGE = {"query": "(query < captured[0])", "key": "(key < captured[1])", "feature": "(feature < captured[2])"}
_TRUNCATING = {"floor_divide": "{0} // {1}", "remainder": "{0} % {1}"}


@dataclass(frozen=True)
class Signature:
    """How many scalars a site is given, and the rank of each tensor."""

    scalars: int
    ranks: tuple[int, ...]

    def position(self, slot: int) -> int:
        return len(_SIZES) + self.scalars + sum(1 + rank for rank in self.ranks[:slot])


@dataclass(frozen=True)
class SiteSource:
    text: str
    # The positive factor left out of each score function, to join log2(e) in the exponent. None where unsafe.
    masked_scale: float | None
    unmasked_scale: float | None


def site_source(spec: Spec, signature: Signature, half: bool, staged: Expr | None) -> SiteSource:
    """With `half` operands the score may use approximate functions. The kernel itself supplies the `staged` load."""
    ranges = key_ranges(find_mask(spec.score))
    functions, scales = [], []
    for name, expr in (("masked", spec.score), ("unmasked", without_mask(spec.score))):
        body, scale = (half and split_scale(expr)) or (expr, None)
        scales.append(scale)
        printer = _Printer(signature, approximate=half, staged=staged)
        result = printer.name(separate_distances(body) if half else body)
        if "score" not in body.reads:
            result = f"tl.where(tile[0] == tile[0], {result}, {result})"
        functions.append(printer.function(name, "tile, at, query, key", result))

    printer = _Printer(signature)
    ends = ", ".join(f"(zero + {printer.name(end)}).to(tl.int32)" for end in (*ranges.visit, *ranges.full))
    printer.lines.append("zero = first_query * 0")
    functions.append(printer.function("key_ranges", "at, first_query, last_query", ends))

    printer = _Printer(signature, approximate=half and spec.dtype.is_half)
    result = printer.name(spec.output)
    functions.append(printer.function("output", "weighted, row_max, row_sum, at, query, feature", result))

    printer = _Printer(signature)
    results = "".join(f"{printer.name(expr)}, " for expr in spec.row_outputs) or "row_sum,"
    functions.append(printer.function("row_outputs", "row_max, row_sum, at, query", f"({results})"))

    if staged is not None:
        printer = _Printer(signature)
        offsets = printer.offsets(staged, lambda at: not at.reads & {"query", "key"})
        functions.append(printer.function("staged_offset", "at", " + ".join(["at[0].to(tl.int64) * 0", *offsets])))
    return SiteSource("\n\n".join(functions), *scales)


def schedule_source(mask: Mask, signature: Signature) -> tuple[str, bool]:
    """The source, and whether it evaluates something on whole tiles and not on their edges alone."""
    bounds = RowBounds(scan=True)
    printer = _Printer(signature)
    ever, always, kept = bounds.of(mask.keep)[1], bounds.of(mask.full)[0], bounds.of(mask.keep)[0]
    results = ", ".join(f"(key >= 0) & {printer.name(condition)}" for condition in (ever, always, kept))
    columns = printer.function("classify", "at, first_query, last_query, query, key", results)
    printer = _Printer(signature)
    anchor = f"(key >= 0) & {printer.name(mask.anchor or const(True))}"
    scans = any(expr.op.startswith("tile_") and "key" in expr.reads for expr in walk(ever, always, kept))
    return columns + "\n\n" + printer.function("anchor", "at, query, key", anchor), scans


class _Printer:
    def __init__(self, signature: Signature, approximate: bool = False, staged: Expr | None = None) -> None:
        self.lines: list[str] = []
        self._signature = signature
        self._approximate, self._staged = approximate, staged
        self._names: dict[Expr, str] = {}
        self._wide: set[Expr] = set()  # integers held in 64 bits

    def function(self, name: str, parameters: str, result: str) -> str:
        return "\n    ".join([f"def {name}({parameters}, captured):", *self.lines, f"return {result}"]) + "\n"

    def name(self, root: Expr) -> str:
        for expr in walk(root):
            if expr in self._names:
                continue
            if expr.args or expr.op == "load":
                text = self._load(expr) if expr.op == "load" else self._operation(expr)
                self._names[expr] = f"v{len(self.lines)}"
                self.lines.append(f"{self._names[expr]} = {text}")
            else:
                self._names[expr] = self._leaf(expr)
        return self._names[root]

    def _leaf(self, leaf: Expr) -> str:
        if leaf.is_const:
            return _literal(leaf.value)
        if leaf.op == "scalar":
            return f"captured[{len(_SIZES) + leaf.value[0]}]"
        return _LEAVES.get(leaf.op, leaf.op)

    def offsets(self, load: Expr, wanted: Callable[[Expr], bool] = lambda _: True) -> list[str]:
        """A term for each index. Those of the row come first, so that only the last sum is as large as the tile."""
        strides = enumerate(load.args, start=self._signature.position(load.value) + 1)
        axes = sorted(((stride, at) for stride, at in strides if wanted(at)), key=lambda axis: "key" in axis[1].reads)
        return [f"tl.cast({self.name(at)}, tl.int64) * captured[{stride}]" for stride, at in axes]

    def _load(self, expr: Expr) -> str:
        pointer = " + ".join([f"captured[{self._signature.position(expr.value)}]", *self.offsets(expr)])
        guard = " & ".join(text for axis, text in _IN_RANGE.items() if axis in expr.reads)
        text = "tile[1]" if expr is self._staged else f"tl.load({pointer}{f', {guard}, 0' if guard else ''})"
        if expr.dtype is DType.INT64:
            self._wide.add(expr)
        if expr.dtype is DType.BOOL:
            return f"{text} != 0"
        return f"{text}.to({'tl.float32' if expr.dtype.is_float else _integer_type(expr.dtype is DType.INT64)})"

    def _operation(self, expr: Expr) -> str:
        names = self._operands(expr)
        if expr.op in ("tile_min", "tile_max"):
            if expr.dtype is DType.BOOL:
                return f"tl.{expr.op[5:]}({names[0]}.to(tl.int32), 0, keep_dims=True) != 0"
            return f"tl.{expr.op[5:]}({names[0]}, 0, keep_dims=True)"
        row = OPS[expr.op]
        template = row.triton
        if expr.op == "cast":
            target = "tl.float32" if expr.dtype.is_float else _integer_type(expr.dtype is DType.INT64)
            template = f"tl.cast({{0}}, {target})"
        elif expr.op == "le" and {"query", "key"} <= expr.reads and all(map(self._is_narrow, expr.args)):
            template = "helpers.at_most({0}, {1})"
        elif expr.op in _TRUNCATING and all(arg.bounds[0] >= 0 for arg in expr.args):
            template = _TRUNCATING[expr.op]
        elif self._approximate and row.approximate and expr.reads & {"score", "row_sum"}:
            template = row.approximate
        elif expr.op == "div" and expr.args[1].is_const and expr.args[1].value:
            # As eager does on a GPU. The interpreter stands in for the CPU, which divides.
            product = f"{names[0]} * {_literal(apply('div', 1.0, expr.args[1]).value)}"
            return self._rounded(expr, f"({row.triton.format(*names)} if helpers.INTERPRETING else {product})")
        return self._rounded(expr, template.format(*names))

    def _is_narrow(self, expr: Expr) -> bool:
        return expr.dtype.is_int and _fits_int32(expr) and expr not in self._wide

    def _operands(self, expr: Expr) -> Sequence[str]:
        integers = [x for x in (expr, *expr.args) if x.dtype.is_int]
        wide = not all(map(self._is_narrow, integers))
        if expr.dtype is DType.INT64 and (wide or expr.op == "cast"):
            self._wide.add(expr)
        names = []
        for arg in expr.args:
            name = self._names[arg]
            if arg.dtype.is_int and arg not in self._wide and (wide or not arg.args):
                # A size of 1 arrives as a Python constant, which has neither a type nor torch's semantics.
                tensor = arg.op in ("query", "key", "feature", "first_query", "last_query")
                name = name if not wide and (tensor or arg.is_const) else f"tl.cast({name}, {_integer_type(wide)})"
            elif arg.is_const and arg.dtype.is_float and (expr.op == "pow" or all(x.is_const for x in expr.args)):
                name = f"tl.cast({name}, tl.float32)"
            names.append(name)
        return names

    @staticmethod
    def _rounded(expr: Expr, text: str) -> str:
        return f"helpers.round_{expr.dtype.value}({text})" if expr.dtype.is_half else text


def _fits_int32(expr: Expr) -> bool:
    low, high = DType.INT32.limits
    return low <= expr.bounds[0] and expr.bounds[1] <= high


def _integer_type(wide: bool) -> str:
    return "tl.int64" if wide else "tl.int32"


def _literal(number: bool | int | float) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    if isinstance(number, float) and 0 < abs(number) < 2.0**-126:
        return f"({number * 2.0**64!r} * tl.cast({2.0**-64!r}, tl.float32))"  # Triton would take it for a float64
    return f"({number!r})" if number < 0 else repr(number)
