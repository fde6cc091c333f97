"""Derivatives of expressions, and which of their parts gradients reach."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .build import Operand, apply, is_moderate, where
from .expr import Expr, const, node, walk
from .primitives import SOFTMAX_STATE, MatchOp
from .recursion import recursive, remembering
from .table import OPS, STOP_GRADIENT

# The leaves that a gradient can reach.
_SOURCES = ("load", "score", MatchOp.PRODUCT, *SOFTMAX_STATE)


class Derivative(NamedTuple):
    """`varying * factor`. The constant is separate so that a kernel can apply it once, after all its sums."""

    varying: Expr
    factor: float = 1.0

    def over(self, factor: float) -> Expr:
        """The whole derivative, divided by `factor`."""
        return apply("mul", self.varying, self.factor / factor) if self.factor else const(0.0)


_ONE = const(1.0)
_ZERO = Derivative(_ONE, 0.0)


def reached(*roots: Expr) -> list[Expr]:
    """The nodes that the roots' gradients flow to, arguments first."""
    order, found = walk(*roots), set(roots)
    for expr in reversed(order):
        if expr in found and expr.op not in ("load", STOP_GRADIENT):
            found.update(arg for arg in expr.args if arg.dtype.is_float)
    return [expr for expr in order if expr in found]


def takes_gradients(root: Expr) -> bool:
    return root.dtype.is_float and any(expr.op in _SOURCES for expr in reached(root))


@functools.lru_cache(maxsize=1024)
def learned_loads(score: Expr) -> tuple[Expr, ...]:
    """The loads that the score's gradient reaches, such as a learned bias."""
    return tuple(expr for expr in reached(score) if expr.op == "load")


@functools.lru_cache(maxsize=1024)
@remembering()
def derivative(score: Expr, source: Expr) -> Derivative:
    """By the dot product or by a load. It is unspecified where the score is -inf, since that key has no weight."""
    derivatives = {source: Derivative(_ONE)}
    for expr in reached(score):
        if expr is not source and expr.op != STOP_GRADIENT and not derivatives.keys().isdisjoint(expr.args):
            is_choice = expr.op == "where"
            derivatives[expr] = _of_choice(expr, derivatives, score) if is_choice else _by_chain_rule(expr, derivatives)
    return derivatives.get(score, _ZERO)


def _by_chain_rule(expr: Expr, derivatives: dict[Expr, Derivative]) -> Derivative:
    partials = OPS[expr.op].derivatives(apply, expr, *expr.args)
    terms = [
        _times(derivatives[arg], partial)
        for arg, partial in zip(expr.args, partials, strict=True)
        if arg in derivatives
    ]
    if not (terms := [term for term in terms if term.factor]):
        return _ZERO
    factor = terms[0].factor
    return Derivative(functools.reduce(functools.partial(apply, "add"), (term.over(factor) for term in terms)), factor)


def _times(left: Derivative, right: Operand) -> Derivative:
    right = right if isinstance(right, Expr) else const(float(right))
    if right.is_const and (not right.number or is_moderate(left.factor * right.number)):
        return Derivative(left.varying, left.factor * right.number)
    product = apply("mul", left.varying, right)
    # In autograd a clamp or a fill gives zero even for an infinite gradient, such as a square root's at zero.
    if math.inf in map(abs, right.bounds) and _passes_a_choice(left.varying):
        product = where(apply("eq", left.varying, 0.0), 0.0, product)
    return Derivative(product, left.factor)


@recursive
def _passes_a_choice(expr: Expr) -> bool:
    reached_args = (arg for arg in expr.args if arg.dtype.is_float and expr.op not in ("load", STOP_GRADIENT))
    return expr.op == "where" or any(map(_passes_a_choice, reached_args))


def _of_choice(choice: Expr, derivatives: dict[Expr, Derivative], score: Expr) -> Derivative:
    condition, *branches = choice.args
    chosen, other = (derivatives.get(branch, _ZERO) for branch in branches)
    if const(-math.inf) in branches and _keeps_minus_infinity(score, choice):
        return other if branches[0].is_const else chosen
    if not (factor := chosen.factor or other.factor):
        return _ZERO
    return Derivative(where(condition, chosen.over(factor), other.over(factor)), factor)


def _keeps_minus_infinity(score: Expr, part: Expr) -> bool:
    """Whether only sums, positive factors and choices lie between the part and the score."""
    above = {part}
    for expr in walk(score):
        if not above.isdisjoint(expr.args):
            scales = expr.op == "mul" and expr.args[1].is_const and expr.args[1].number > 0
            if not (scales or expr.op in ("add", "cast", "where")):
                return False
            above.add(expr)
    return True


def stop_gradient(expr: Expr) -> Expr:
    """The same value, through which no gradient flows."""
    return node(STOP_GRADIENT, expr.dtype, [expr], bounds=expr.bounds) if takes_gradients(expr) else expr


def stop_gradient_at_root(root: Expr) -> Expr:
    """`f(stop(a), stop(b))` as `stop(f(a, b))`, so that the matcher still recognises a softmax in `f`."""
    flow = set(reached(root))
    if root.op == STOP_GRADIENT or takes_gradients(root) or all(expr.op != STOP_GRADIENT for expr in flow):
        return root
    done: dict[Expr, Expr] = {}
    # Conditions on a row's reductions take no gradient, but must go on sharing their nodes with the rest.
    for expr in (expr for expr in walk(root) if expr in flow or expr.has_reduction):
        args = tuple(done.get(arg, arg) for arg in expr.args)
        rebuilt = expr if args == expr.args else node(expr.op, expr.dtype, args, expr.value)
        done[expr] = expr.args[0] if expr.op == STOP_GRADIENT else rebuilt
    return stop_gradient(done[root])


def stop_gradient_at_leaves(root: Expr) -> Expr:
    """`stop(f(a, b))` as `f(stop(a), stop(b))`, so that the analyses still find the masks and scales in `f`."""

    @recursive
    def moved(expr: Expr, is_stopped: bool) -> Expr:
        if expr.op == STOP_GRADIENT:
            return moved(expr.args[0], True)
        if expr.op in _SOURCES or not expr.args:
            return stop_gradient(expr) if is_stopped else expr
        args = (moved(arg, is_stopped and expr.dtype.is_float) for arg in expr.args)
        return node(expr.op, expr.dtype, args, expr.value)

    return moved(root, False)
