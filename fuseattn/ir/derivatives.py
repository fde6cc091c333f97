"""Derivatives of expressions, and which of their parts gradients reach."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .build import Operand, apply, is_moderate, where
from .expr import Expr, const, node, walk
from .table import OPS

_SOURCES = ("load", "score", "product", "weighted", "row_max", "row_sum")


class Slope(NamedTuple):
    """A derivative. Its constant factor is kept apart, so that a kernel can apply it once, after all its sums."""

    varying: Expr
    factor: float = 1.0

    def over(self, factor: float) -> Expr:
        return apply("mul", self.varying, self.factor / factor) if self.factor else const(0.0)


_ONE = const(1.0)
_NONE = Slope(_ONE, 0.0)


def reached(*roots: Expr) -> list[Expr]:
    """The nodes that the roots' gradients flow to, arguments first."""
    order, found = walk(*roots), set(roots)
    for expr in reversed(order):
        if expr in found and expr.op not in ("load", "frozen"):
            found.update(arg for arg in expr.args if arg.dtype.is_float)
    return [expr for expr in order if expr in found]


def takes_gradients(root: Expr) -> bool:
    return root.dtype.is_float and any(expr.op in _SOURCES for expr in reached(root))


@functools.lru_cache(maxsize=1024)
def learned_loads(score: Expr) -> tuple[Expr, ...]:
    return tuple(expr for expr in reached(score) if expr.op == "load")


@functools.lru_cache(maxsize=1024)
def slope(score: Expr, source: Expr) -> Slope:
    """The derivative by the dot product or by a load. It may be anything where the score is -inf, and has no weight."""
    slopes = {source: Slope(_ONE)}
    for expr in reached(score):
        if expr is not source and expr.op != "frozen" and not slopes.keys().isdisjoint(expr.args):
            slopes[expr] = _of_choice(expr, slopes, score) if expr.op == "where" else _by_chain_rule(expr, slopes)
    return slopes.get(score, _NONE)


def _by_chain_rule(expr: Expr, slopes: dict[Expr, Slope]) -> Slope:
    partials = OPS[expr.op].slopes(apply, expr, *expr.args)
    terms = [_times(slopes[arg], partial) for arg, partial in zip(expr.args, partials, strict=True) if arg in slopes]
    if not (terms := [term for term in terms if term.factor]):
        return _NONE
    factor = terms[0].factor
    return Slope(functools.reduce(functools.partial(apply, "add"), (term.over(factor) for term in terms)), factor)


def _times(left: Slope, right: Operand) -> Slope:
    right = right if isinstance(right, Expr) else const(float(right))
    if right.is_const and (not right.value or is_moderate(left.factor * right.value)):
        return Slope(left.varying, left.factor * right.value)
    product = apply("mul", left.varying, right)
    # A clamp or a fill stops even an infinite gradient, such as that of a square root at zero.
    if math.inf in map(abs, right.bounds) and any(expr.op == "where" for expr in reached(left.varying)):
        product = where(apply("eq", left.varying, 0.0), 0.0, product)
    return Slope(product, left.factor)


def _of_choice(choice: Expr, slopes: dict[Expr, Slope], score: Expr) -> Slope:
    condition, *branches = choice.args
    chosen, other = (slopes.get(branch, _NONE) for branch in branches)
    if const(-math.inf) in branches and _keeps_minus_infinity(score, choice):
        return other if branches[0].is_const else chosen
    if not (factor := chosen.factor or other.factor):
        return _NONE
    return Slope(where(condition, chosen.over(factor), other.over(factor)), factor)


def _keeps_minus_infinity(score: Expr, part: Expr) -> bool:
    """Whether only sums, positive factors and choices lie between the part and the score."""
    above = {part}
    for expr in walk(score):
        if not above.isdisjoint(expr.args):
            scales = expr.op == "mul" and expr.args[1].is_const and expr.args[1].value > 0
            if not (scales or expr.op in ("add", "cast", "where")):
                return False
            above.add(expr)
    return True


def frozen(expr: Expr) -> Expr:
    """The same value, through which no gradient flows."""
    return node("frozen", expr.dtype, [expr], bounds=expr.bounds) if takes_gradients(expr) else expr


def frozen_outside(root: Expr) -> Expr:
    """What is computed from frozen parts alone, as one frozen whole, so that patterns within it are still seen."""
    flow = set(reached(root))
    if root.op == "frozen" or takes_gradients(root) or all(expr.op != "frozen" for expr in flow):
        return root
    done: dict[Expr, Expr] = {}
    for expr in (expr for expr in walk(root) if expr in flow or "normalised" in expr.reads):  # tests of a row, too
        args = tuple(done.get(arg, arg) for arg in expr.args)
        rebuilt = expr if args == expr.args else node(expr.op, expr.dtype, args, expr.value, reads=expr.reads)
        done[expr] = expr.args[0] if expr.op == "frozen" else rebuilt
    return frozen(done[root])


def frozen_inside(root: Expr) -> Expr:
    """Freezes the sources of each frozen part and not its result, so that its masks and scales are still seen."""

    @functools.cache
    def moved(expr: Expr, freezes: bool) -> Expr:
        if expr.op == "frozen":
            return moved(expr.args[0], True)
        if expr.op in _SOURCES or not expr.args:
            return frozen(expr) if freezes else expr
        args = (moved(arg, freezes and expr.dtype.is_float) for arg in expr.args)
        return node(expr.op, expr.dtype, args, expr.value)

    return moved(root, False)
