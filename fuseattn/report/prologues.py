"""The work that a kernel does on Q, K or V, in one line. As a formula it is mostly index arithmetic."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from ..ir.build import apply, substitute
from ..ir.expr import INDEX_LIMIT, Expr, const, find, walk
from .formulas import formula
from .words import tallied

_LONGEST_FORMULA = 68  # a line of the report, after its label
_MAX_NODES_IN_PRODUCT = 16


class _Product(NamedTuple):
    is_negative: bool
    factors: list[Expr]  # without constants and casts


def summary(prologue: Expr) -> str:
    """`rotary embedding` if it is one, or else its formula if that is short, or else its operations."""
    elements = _elements(prologue)
    if rotated := _rotated_count(elements):
        return "rotary embedding" + f" on {rotated} of {len(elements)} features" * (rotated < len(elements))
    whole = formula(prologue)
    return whole if len(whole) <= _LONGEST_FORMULA else f"{_operations(prologue)} (see --show formulas)"


def _operations(prologue: Expr) -> str:
    """Those on the data, leaving out the arithmetic on indices."""
    loads = set(find(prologue, lambda expr: expr.op == "load"))
    names = []
    for expr in walk(prologue, closed=loads):
        if expr in loads and any("load" in at.reads for at in expr.args):
            names.append("gather")
        elif expr not in loads and expr.args and expr.dtype.is_float and expr.op != "cast":
            names.append(expr.op)
    return tallied(names) or "load"


def _elements(prologue: Expr) -> list[Expr]:
    """The expression for each feature, in which the simplifier has resolved the slices and concatenations."""
    features = find(prologue, lambda expr: expr.op == "feature")
    if len(features) != 1 or features[0].extent == INDEX_LIMIT:
        return []
    return [_uncast(substitute(prologue, {features[0]: const(n)})) for n in range(features[0].extent)]


def _rotated_count(elements: list[Expr]) -> int:
    """How many come in pairs `a * cos - b * sin` and `b * cos + a * sin`, where `a` and `b` are of one tensor.

    Zero unless all the others are plain loads. Any factor may stand for `cos` and `sin`, and any features may pair up.
    """
    computed = [element for element in elements if element.op != "load"]
    signs: defaultdict[frozenset[Expr], Counter[bool]] = defaultdict(Counter)  # by {a, b}: whether each one subtracts
    for element in computed:
        if (terms := _two_products(element)) is None:
            return 0
        left, right = terms
        for a, b in itertools.product(left.factors, right.factors):
            if a.op == b.op == "load" and a.slot == b.slot and a is not b:
                signs[frozenset((a, b))][left.is_negative != right.is_negative] += 1
    # Counted for each tensor, since a table that holds both `cos` and `sin` has such pairs too.
    pairs = Counter(next(iter(pair)).slot for pair, seen in signs.items() if seen == {True: 1, False: 1})
    return len(computed) if len(computed) in (2 * count for count in pairs.values()) else 0


def _two_products(element: Expr) -> tuple[_Product, _Product] | None:
    """None unless it is `a * b + c * d`, with any signs and constant factors."""
    if element.op == "fma":
        left, right = _product(apply("mul", *element.args[:2])), _product(element.args[2])
    elif element.op in ("add", "sub"):
        left, right = _product(element.args[0]), _product(element.args[1], is_negative=element.op == "sub")
    else:
        return None
    return (left, right) if left and right else None


def _product(term: Expr, is_negative: bool = False) -> _Product | None:
    factors, pending = [], [term]
    for _ in range(_MAX_NODES_IN_PRODUCT):
        part = _uncast(pending.pop())
        if part.op == "mul":
            pending += part.args
        elif part.is_const:
            is_negative ^= part.number < 0
        else:
            factors.append(part)
        if not pending:
            return _Product(is_negative, factors) if len(factors) == 2 else None
    return None


def _uncast(expr: Expr) -> Expr:
    while expr.op == "cast" and expr.args[0].dtype.is_float:
        expr = expr.args[0]
    return expr
