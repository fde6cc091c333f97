"""Prints expressions as the body of a Triton function. Needs no Triton itself.

Only numbers and names from `op_text.py` reach the text.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence

from ...ir.analysis.rounding import exact_parts
from ...ir.analysis.runs import is_key_range, period_of, towards_the_key
from ...ir.analysis.scores import sign_of_key
from ...ir.analysis.separable import labels_of, selects_scores, varies_within_a_tile
from ...ir.build import apply, key_side, rewrite, summed
from ...ir.dtypes import DType
from ...ir.expr import INDEX_LIMIT, Expr, const, variable, walk
from ...ir.recursion import recursive, remembering
from .captured import SIZES, Signature
from .op_text import OP_TEXT

SHARED_KEYS = tuple(f"shared_key_{n}" for n in range(4))
_LEAVES = {"score": "tile.dots", "batch": "at.batch", "head": "at.head", "group": "at.group"} | {
    n: f"captured[{i}]" for i, n in enumerate(SIZES)
}
_IN_RANGE = {"key": "(key < captured[1])", "feature": "(feature < captured[2])"}
_LAST_QUERY_AT_MOST = "query = tl.minimum(query, captured[0] - 1)"  # cheaper than a guard on every load
_TRUNCATING = {"floor_divide": "{0} // {1}", "remainder": "{0} % {1}"}


class Printer:
    def __init__(
        self,
        signature: Signature,
        approximate: bool = False,
        given: Mapping[Expr, str] | None = None,
        in_range: Collection[str] = (),
    ) -> None:
        """The kernel itself fetches the `given` expressions. Loads need no guard on the axes that are `in_range`."""
        self.lines: list[str] = []
        self._signature = signature
        self._approximate, self._given = approximate, dict(given or {})
        self._guards = {axis: text for axis, text in _IN_RANGE.items() if axis not in in_range}
        self._clamps = "query" not in in_range
        self._names: dict[Expr, str] = {}
        self._wide: set[Expr] = set()  # integers held in 64 bits
        self._exact: set[Expr] = set()

    def function(self, name: str, parameters: str, result: str) -> str:
        clamp = (
            [_LAST_QUERY_AT_MOST]
            * self._clamps
            * any(e.op == "load" and "query" in e.reads for e in self._names if e not in self._given)
        )
        return "\n    ".join([f"def {name}({parameters}, captured):", *clamp, *self.lines, f"return {result}"]) + "\n"

    def loads(self) -> list[Expr]:
        """Those that it has printed, but for any that give the position of another."""
        loads = [expr for expr in self._names if expr.op == "load"]
        return [load for load in loads if not any(load in walk(*other.args) for other in loads)]

    def name(self, root: Expr) -> str:
        if root not in self._names:
            self._exact |= exact_parts(root)
        return self._name(root)

    def _name(self, root: Expr) -> str:
        for expr in walk(root, closed=ChainMap(self._names, self._given)):
            if expr in self._names:
                continue
            if expr.args or expr.op == "load":
                self._define(
                    expr, self._load(expr) if expr.op == "load" or expr in self._given else self._operation(expr)
                )
            else:
                self._names[expr] = self._leaf(expr)
        return self._names[root]

    def _leaf(self, leaf: Expr) -> str:
        if leaf.is_const:
            return _literal(leaf.number)
        if leaf.op == "scalar":
            return f"captured[{len(SIZES) + leaf.slot}]"
        return _LEAVES.get(leaf.op, leaf.op)

    @remembering()
    def name_as_bits(self, root: Expr, decided: Sequence[Expr], keys_are_columns: bool = True) -> None:
        """Prints each choice by a `decided` condition with no comparison for each score, from `tile.key_bits`.

        If the `keys_are_columns`, so too for ranges of keys, and a distance takes no conversion for each key.
        """
        self._exact |= exact_parts(root)
        for expr in walk(root, closed=self._given):
            if keys_are_columns and expr not in self._given and (sign := sign_of_key(expr)):
                start = f"{sign} * tl.cast(tile.key_bits.own_first_key, tl.float32) - {self._name(expr.args[1])}"
                self._define(expr, f"{start} {'+' if sign > 0 else '-'} tile.key_bits.offset")
            if not selects_scores(expr):
                continue
            if (condition := expr.args[0]) in decided:
                word = f"tile.key_bits.words[{decided.index(condition)}]"
            elif keys_are_columns and is_key_range(condition) and condition not in self._given:
                word = self.word(condition, "tile.key_bits.own_first_key")
            else:
                continue
            chosen, other = map(self._name, expr.args[1:])
            self._define(expr, self._rounded(expr, f"key_bits.select({word}, tile.key_bits.bit, {chosen}, {other})"))

    @remembering()
    def word(self, root: Expr, own_first_key: str) -> str:
        """A separable condition as bits.

        All but ranges of keys need the `SHARED_KEYS` of `key_bits.py`, and `tile_key`, which is any key of the tile.
        """

        def at_shared_keys(expr: Expr) -> str:
            return f"({', '.join(self.name(_at_key(expr, name)) for name in SHARED_KEYS)})"

        @recursive
        def bits(expr: Expr) -> str:
            if expr.op in ("logical_and", "logical_or", "logical_not"):
                return self._assigned(OP_TEXT[expr.op].plain.format(*map(bits, expr.args)))
            if is_key_range(expr):
                simpler = towards_the_key(expr)
                return self._run_of_keys(expr, own_first_key) if simpler is None else bits(simpler)
            if not varies_within_a_tile(expr):
                return f"tl.where({self.name(_at_key(expr, 'tile_key'))}, -1, 0)"
            if "query" not in expr.reads:
                return f"key_bits.voted({at_shared_keys(expr)})"
            labels = labels_of(expr)
            assert labels
            return f"key_bits.equal({self.name(labels.of_query)}, {at_shared_keys(labels.of_key)})"

        return bits(root)

    def _run_of_keys(self, comparison: Expr, own_first_key: str) -> str:
        is_upper = "key" in comparison.args[0].reads
        keyed, limit = comparison.args if is_upper else reversed(comparison.args)
        # Every key lies within these limits, so that a sentinel fits 32 bits too.
        end = self.name(apply("minimum", apply("maximum", limit, -1), INDEX_LIMIT))
        if (period := period_of(keyed)) is None:
            return f"key_bits.{'up_to' if is_upper else 'from_on'}({end}, {own_first_key})"
        if is_upper:
            return f"key_bits.in_each_period({end}, {own_first_key}, {period})"
        return f"~key_bits.in_each_period({end} - 1, {own_first_key}, {period})"

    def _define(self, expr: Expr, text: str) -> None:
        self._names[expr] = self._assigned(text)

    def _assigned(self, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def offsets(self, load: Expr, wanted: Callable[[Expr], bool] = lambda _: True) -> list[str]:
        """A term for each index. Those of the row come first, so that only the last sum is as large as the tile."""
        strides = enumerate(load.args, start=self._signature.position(load.slot) + 1)
        parts = [(stride, part) for stride, at in strides if wanted(at) for part in _row_and_key_parts(at)]
        axes = sorted(parts, key=lambda axis: "key" in axis[1].reads)
        return [f"tl.cast({self.name(at)}, tl.int64) * captured[{stride}]" for stride, at in axes]

    def pointer(self, load: Expr) -> str:
        return " + ".join([f"captured[{self._signature.position(load.slot)}]", *self.offsets(load)])

    def _load(self, expr: Expr) -> str:
        guard = " & ".join(text for axis, text in self._guards.items() if axis in expr.reads)
        text = self._given.get(expr) or f"tl.load({self.pointer(expr)}{f', {guard}, 0' if guard else ''})"
        if expr.dtype is DType.INT64:
            self._wide.add(expr)
        if expr.dtype is DType.BOOL:
            return f"{text} != 0"
        return f"{text}.to({held_type(expr)})"

    def _operation(self, expr: Expr) -> str:
        names = self._operands(expr)
        if expr.op in ("tile_min", "tile_max"):
            # A scalar where it can be. Reduced to a 1 x 1 tile, it would force the rows' layout on the keys.
            reduce = f"tl.{expr.op[5:]}({{}}{', 0, keep_dims=True' if 'key' in expr.reads else ''})".format
            return reduce(f"{names[0]}.to(tl.int32)") + " != 0" if expr.dtype is DType.BOOL else reduce(names[0])
        row = OP_TEXT[expr.op]
        template = row.plain
        if expr.op == "cast":
            truncates = expr.dtype.is_int and expr.args[0].dtype.is_float
            template = f"{'helpers.truncate' if truncates else 'tl.cast'}({{0}}, {held_type(expr)})"
        elif expr.op == "le" and {"query", "key"} <= expr.reads and all(map(self._is_narrow, expr.args)):
            template = "helpers.at_most({0}, {1})"
        elif selects_scores(expr) and expr.args[0].op in ("logical_and", "logical_or"):
            template = "helpers.select({0}, {1}, {2})"
        elif expr.op in _TRUNCATING and all(arg.bounds[0] >= 0 for arg in expr.args):
            template = _TRUNCATING[expr.op]
        elif row.approximate and self._may_approximate(expr):
            template = row.approximate
        elif row.exact and expr in self._exact and not _is_always_exact(expr):
            template = row.exact
        elif expr.op == "div" and expr.args[1].is_const and expr.args[1].number:
            # As eager does on a GPU. The interpreter stands in for the CPU, which divides.
            multiply = OP_TEXT["mul"].exact if expr in self._exact else OP_TEXT["mul"].plain
            product = multiply.format(names[0], _literal(apply("div", 1.0, expr.args[1]).number))
            return self._rounded(expr, f"({row.plain.format(*names)} if helpers.INTERPRETING else {product})")
        return self._rounded(expr, template.format(*names))

    def _may_approximate(self, expr: Expr) -> bool:
        return self._approximate and expr not in self._exact and bool(expr.reads & {"score", "row_sum", "feature"})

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
            elif (
                arg.is_const
                and arg.dtype.is_float
                and (expr.op in ("pow", "fma") or all(x.is_const for x in expr.args))
            ):
                name = f"tl.cast({name}, tl.float32)"
            names.append(name)
        return names

    @staticmethod
    def _rounded(expr: Expr, text: str) -> str:
        if expr.dtype is DType.FLOAT16 and any(part.dtype is DType.BFLOAT16 for part in walk(expr)):
            return f"helpers.round_f16_from_bf16({text})"
        return f"helpers.round_{expr.dtype.value}({text})" if expr.dtype.is_half else text


def _is_always_exact(expr: Expr) -> bool:
    """Whether the plain operator, which the compiler optimises better, leaves it nothing to contract."""
    if expr.op in ("add", "sub") and all(arg.op in ("const", "cast", "load") for arg in expr.args):
        return True
    return not expr.dtype.is_float or (expr.op == "mul" and expr.args[1] is const(-1.0))


def _at_key(expr: Expr, name: str) -> Expr:
    return rewrite(expr, lambda part: variable(name, part.dtype, part.bounds) if part.op == "key" else None)


def _row_and_key_parts(position: Expr) -> list[Expr]:
    if not {"query", "key"} <= position.reads:
        return [position]
    keyed, rest = key_side(position, const(0))
    return [apply("mul", rest, -1), summed(keyed)]


def _fits_int32(expr: Expr) -> bool:
    low, high = DType.INT32.limits
    return low <= expr.bounds[0] and expr.bounds[1] <= high


def held_type(expr: Expr) -> str:
    return "tl.float32" if expr.dtype.is_float else _integer_type(expr.dtype is DType.INT64)


def _integer_type(wide: bool) -> str:
    return "tl.int64" if wide else "tl.int32"


def _literal(number: bool | int | float) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    if isinstance(number, float) and 0 < abs(number) < 2.0**-126:
        return f"({number * 2.0**64!r} * tl.cast({2.0**-64!r}, tl.float32))"  # Triton would take it for a float64
    return f"({number!r})" if number < 0 else repr(number)
