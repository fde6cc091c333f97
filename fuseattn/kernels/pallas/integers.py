"""A spec's integers have 64 bits. A TPU's kernels have 32, and so does the rest of JAX by default."""

from __future__ import annotations

from ...ir.build import apply, linear, rewrite, substitute
from ...ir.dtypes import DType
from ...ir.expr import Expr, node, walk

_LOW, _HIGH = DType.INT32.limits


def is_wide(expr: Expr) -> bool:
    """Whether it may not fit 32 bits, if the tensors that it loads have the types that the spec gives them."""
    return expr.dtype.is_int and not _LOW <= expr.bounds[0] <= expr.bounds[1] <= _HIGH


def overflows(*roots: Expr) -> bool:
    """Whether constants and positions alone pass 32 bits, as in a hash of the key."""
    exact = (expr for expr in walk(*roots) if expr.op in ("const", "add", "sub", "mul") and "load" not in expr.reads)
    return any(is_wide(expr) and not any(map(is_wide, expr.args)) for expr in exact)


def with_clamped_limits(root: Expr) -> Expr:
    """Clamps a loaded limit to the range of what it is compared with, so that a sentinel such as `iinfo.max` fits."""
    done: dict[Expr, Expr] = {}

    def clamped(expr: Expr) -> Expr | None:
        if expr.op not in ("le", "lt", "eq") or not expr.args[0].dtype.is_int:
            return None
        sides = [done[side] for side in expr.args]
        if not any(map(is_wide, walk(*sides))):
            return None
        terms, offset = linear(node("sub", DType.INT64, sides))
        if not terms:
            return None
        limit = max(terms, key=_reach)
        rest = abs(offset) + sum(abs(factor) * _reach(atom) for atom, factor in terms.items() if atom is not limit)
        is_read_elsewhere = any(limit in walk(atom) for atom in terms if atom is not limit)
        if is_read_elsewhere or (rest + 1) * (abs(terms[limit]) + 1) > _HIGH:
            return None
        within = apply("minimum", apply("maximum", limit, -rest - 1), rest + 1)
        return apply(expr.op, *(substitute(side, {limit: within}) for side in sides))

    return rewrite(root, clamped, done)


def _reach(expr: Expr) -> int:
    return int(max(map(abs, expr.bounds)))
