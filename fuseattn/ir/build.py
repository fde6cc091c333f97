"""Constructors that simplify as they build, so that different spellings of a mask meet in one form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping

from .dtypes import DType, Number
from .expr import FALSE, TRUE, Expr, const, node, walk
from .recursion import recursive, remembering
from .table import OPS, WEIGHT

Operand = Expr | Number
Terms = dict[Expr, int]


def apply(name: str, *operands: Operand, dtype: DType | None = None) -> Expr:
    """An operation of the table. Its operands are of one kind, and a float result is rounded to `dtype`."""
    args = tuple(x if isinstance(x, Expr) else const(x) for x in operands)
    if OPS[name].predicate:
        dtype = DType.BOOL
    elif dtype is None or (dtype.is_int and name != "cast"):
        dtype = DType.FLOAT32 if args[-1].dtype.is_float else DType.INT64
    if name == WEIGHT:  # it must stay, whatever it marks
        return node(name, dtype, args)
    if all(arg.is_const for arg in args):
        try:
            return const(OPS[name].fold(*(arg.number for arg in args)), dtype)
        except (ArithmeticError, ValueError):
            pass  # such as log(0), which the kernel evaluates by the rules of floats
    simpler = _through_choice(name, args, dtype) or (name in _RULES and _RULES[name](dtype, *args))
    result = simpler or node(name, dtype, args)
    is_known = not result.dtype.is_float and result.bounds[0] == result.bounds[1]
    return const(result.bounds[0], dtype) if is_known else result


def where(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    chosen, other = (x if isinstance(x, Expr) else const(x) for x in (chosen, other))
    if chosen.dtype is DType.BOOL:
        return any_of(all_of(condition, chosen), all_of(negate(condition), other))
    return apply("where", condition, chosen, other)


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype is dtype:
        return expr
    if dtype is DType.BOOL:
        return negate(apply("eq", expr, const(0, expr.dtype)))
    if expr.dtype is DType.BOOL:
        return where(expr, const(1, dtype), const(0, dtype))
    return apply("cast", expr, dtype=dtype)


@recursive
def negate(condition: Expr) -> Expr:
    return apply("logical_not", condition)


def all_of(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(apply, "logical_and"), conditions, TRUE)


def any_of(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(apply, "logical_or"), conditions, FALSE)


@recursive
def linear(expr: Expr) -> tuple[Mapping[Expr, int], int]:
    """An integer expression as a sum of multiples of other expressions, and a constant."""
    if expr.is_const:
        return {}, expr.value_as(int)
    if expr.op in ("add", "sub"):
        return _combine((expr.args[0], 1), (expr.args[1], 1 if expr.op == "add" else -1))
    if expr.op == "mul" and expr.args[1].is_const:
        return _combine((expr.args[0], expr.args[1].value_as(int)))
    return {expr: 1}, 0


def _combine(*parts: tuple[Expr, int]) -> tuple[Terms, int]:
    terms: Terms = {}
    offset = 0
    for part, factor in parts:
        inner, constant = linear(part)
        offset += factor * constant
        for atom, coefficient in inner.items():
            terms[atom] = terms.get(atom, 0) + factor * coefficient
    return {atom: coefficient for atom, coefficient in terms.items() if coefficient}, offset


def summed(terms: Terms, offset: int = 0) -> Expr:
    """The inverse of `linear`. Terms that vary with the key come last, so the rest is computed once a row."""
    parts = list(terms.items())
    if offset:
        parts.append((const(offset), 1))
    total = None
    for atom, coefficient in sorted(parts, key=lambda part: ("key" in part[0].reads, part[1] < 0)):
        factor = coefficient if total is None else abs(coefficient)
        term = atom if factor == 1 else node("mul", DType.INT64, (atom, const(factor)))
        total = term if total is None else node("add" if coefficient > 0 else "sub", DType.INT64, (total, term))
    return total or const(0)


def key_side(left: Expr, right: Expr) -> tuple[Terms, Expr]:
    """`(keyed, rest)` such that `left - right == summed(keyed) - rest`, and only `keyed` varies with the key."""
    terms, offset = _combine((left, 1), (right, -1))
    keyed = {atom: factor for atom, factor in terms.items() if "key" in atom.reads}
    return keyed, summed({atom: -factor for atom, factor in terms.items() if atom not in keyed}, -offset)


def rewrite(root: Expr, replace: Callable[[Expr], Expr | None], done: dict[Expr, Expr] | None = None) -> Expr:
    """Rebuild from the leaves up. `replace` sees each original node and may give its substitute.

    A `replace` that rewrites a node's arguments in turn must pass on `done`, which holds the nodes rebuilt so far.
    """
    done = {} if done is None else done
    with remembering():
        for expr in walk(root, closed=done):
            if expr not in done:
                done[expr] = replace(expr) or rebuild(expr, (done[arg] for arg in expr.args))
    return done[root]


def substitute(root: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, mapping.get)


def rebuild(expr: Expr, args: Iterable[Expr]) -> Expr:
    args = tuple(args)
    if args == expr.args:
        return expr
    if expr.op == "load":
        return node(expr.op, expr.dtype, args, expr.value)
    return apply(expr.op, *args, dtype=expr.dtype)


def _is(expr: Expr, number: Number) -> bool:
    return expr.is_const and expr.value == number


def _through_choice(name: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """`f(where(c, a, b))` as `where(c, f(a), f(b))` for constants `a` and `b`: a 0/1 mask becomes a condition."""
    varying = {arg for arg in args if not arg.is_const}
    if name == "where" or len(varying) != 1:
        return None
    (choice,) = varying
    if choice.op != "where" or not all(branch.is_const for branch in choice.args[1:]):
        return None
    branches = (apply(name, *(b if arg is choice else arg for arg in args), dtype=dtype) for b in choice.args[1:])
    return where(choice.args[0], *branches)


def _add(dtype: DType, left: Expr, right: Expr) -> Expr | None:
    if dtype.is_int:
        return summed(*_combine((left, 1), (right, 1)))
    return left if _is(right, 0) else right if _is(left, 0) else None


def _sub(dtype: DType, left: Expr, right: Expr) -> Expr | None:
    if dtype.is_int:
        return summed(*_combine((left, 1), (right, -1)))
    return left if _is(right, 0) else None


def _mul(dtype: DType, left: Expr, right: Expr) -> Expr | None:
    if left.is_const:
        return apply("mul", right, left, dtype=dtype)
    if _is(right, 1):
        return left
    if right.is_const and dtype.is_int:
        return summed(*_combine((left, right.value_as(int))))
    if right.is_const and _is_scaled_score(left) and is_moderate(factor := left.args[1].number * right.number):
        return apply("mul", left.args[0], factor, dtype=dtype)
    if _is_indicator(left) and _is_indicator(right):
        return where(all_of(left.args[0], right.args[0]), *left.args[1:])
    return None


def _fma(dtype: DType, left: Expr, right: Expr, addend: Expr) -> Expr | None:
    """As a multiply and an add where the product is exact, so that a mask in the product is recognised."""
    if any(map(_is_sign, (left, right))):
        return apply("add", addend, apply("mul", left, right), dtype=dtype)
    return apply("mul", left, right, dtype=dtype) if _is(addend, 0) else None


def _is_sign(expr: Expr) -> bool:
    return all(x.is_const and x.number in (-1, 0, 1) for x in (expr.args[1:] if expr.op == "where" else [expr]))


def is_moderate(factor: float) -> bool:
    """Whether a scale can move past other operations with no overflow or underflow."""
    return 2.0**-30 < abs(factor) < 2.0**30


def _is_scaled_score(expr: Expr) -> bool:
    """A dot product or a bounded function of one, times a constant. A masked score might overflow on the way."""
    if expr.op != "mul" or "score" not in expr.reads or not expr.args[1].is_const:
        return False
    return not expr.args[0].args or is_moderate(max(map(abs, expr.args[0].bounds)))


def _is_indicator(expr: Expr) -> bool:
    return expr.op == "where" and _is(expr.args[1], 1) and _is(expr.args[2], 0)


def _div(dtype: DType, left: Expr, right: Expr) -> Expr | None:
    if right.is_const and right.number and ("score" in left.reads or right.number == 1):
        return apply("mul", left, 1 / right.number, dtype=dtype)
    return None


def _floor_divide(_: DType, left: Expr, right: Expr) -> Expr | None:
    return left if _is(right, 1) else None


def _remainder(_: DType, left: Expr, right: Expr) -> Expr | None:
    return left if left.bounds[0] >= 0 and left.bounds[1] < right.bounds[0] else None


def _extreme(larger: bool) -> Callable[[DType, Expr, Expr], Expr | None]:
    def rule(dtype: DType, left: Expr, right: Expr) -> Expr | None:
        if left is right:
            return left
        for low, high in ((left, right), (right, left)):
            if dtype.is_int and low.bounds[1] <= high.bounds[0]:
                return high if larger else low
        return None

    return rule


def _compare(name: str) -> Callable[[DType, Expr, Expr], Expr | None]:
    """Integer comparisons become `le` or `eq`, with all that varies with the key on one side."""

    def rule(_: DType, left: Expr, right: Expr) -> Expr | None:
        if not left.dtype.is_int:
            integers = [_as_integer(side) for side in (left, right)]
            return apply(name, integers[0], integers[1]) if integers[0] and integers[1] else None
        if _may_wrap(left) or _may_wrap(right):
            return TRUE if left is right and name != "lt" else None
        if name == "lt":
            return apply("le", apply("add", left, 1), right)
        keyed, rest = key_side(left, right)
        if not keyed and rest.is_const:
            return const(OPS[name].fold(0, rest.number))
        if not keyed:
            return None
        if all(factor < 0 for factor in keyed.values()):
            flipped = summed({atom: -factor for atom, factor in keyed.items()})
            return node(name, DType.BOOL, (apply("mul", rest, -1), flipped))
        return node(name, DType.BOOL, (summed(keyed), rest))

    return rule


def _may_wrap(expr: Expr) -> bool:
    """Whether moving terms across a comparison could overflow, as beside a sentinel of `iinfo.max`."""
    return max(map(abs, expr.bounds)) >= 2**61


@recursive
def _as_integer(expr: Expr) -> Expr | None:
    """The integer expression that a float32 one equals exactly, as with `arange(n, dtype=float32)`."""
    if expr.dtype is not DType.FLOAT32 or max(map(abs, expr.bounds)) >= 2**24:
        return None
    if expr.is_const:
        return const(int(expr.number)) if expr.number == int(expr.number) else None
    if expr.op == "cast" and expr.args[0].dtype.is_int:
        return expr.args[0]
    if expr.op in ("add", "sub", "mul", "abs"):
        args = [found for arg in expr.args if (found := _as_integer(arg))]
        return apply(expr.op, *args) if len(args) == len(expr.args) else None
    return None


def _connective(absorbing: Expr) -> Callable[[DType, Expr, Expr], Expr | None]:
    def rule(_: DType, left: Expr, right: Expr) -> Expr | None:
        if absorbing in (left, right):
            return absorbing
        return right if left.is_const or left is right else left if right.is_const else None

    return rule


def _not(_: DType, condition: Expr) -> Expr | None:
    if condition.op == "logical_not":
        return condition.args[0]
    if condition.op in ("le", "lt") and condition.args[0].dtype.is_int:
        return apply("lt" if condition.op == "le" else "le", *reversed(condition.args))
    if condition.op in ("logical_and", "logical_or"):
        return (any_of if condition.op == "logical_and" else all_of)(*map(negate, condition.args))
    return None


def _where(_: DType, condition: Expr, chosen: Expr, other: Expr) -> Expr | None:
    if condition.is_const:
        return chosen if condition.value else other
    if chosen is other:
        return chosen
    if condition.op == "logical_not":
        return where(condition.args[0], other, chosen)
    if chosen.op == "where" and chosen.args[2] is other:
        return where(all_of(condition, chosen.args[0]), chosen.args[1], other)
    if _is(chosen, 0) and _is(other, 1):
        flipped = negate(condition)
        return None if flipped.op == "logical_not" else where(flipped, other, chosen)
    return None


def _cast(dtype: DType, expr: Expr) -> Expr | None:
    if dtype.is_float and expr.dtype.is_byte:  # any float holds it exactly
        return expr if expr.dtype.is_float else node("cast", DType.FLOAT32, [expr])
    if dtype.is_float:
        return expr if expr.dtype is dtype or (expr.dtype.is_float and dtype is DType.FLOAT32) else None
    low, high = dtype.limits
    return expr if expr.dtype.is_int and low <= expr.bounds[0] and expr.bounds[1] <= high else None


# Each takes the result's type and the arguments, and gives a simpler form or None.
_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "fma": _fma,
    "div": _div,
    "div_rn": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "minimum": _extreme(larger=False),
    "maximum": _extreme(larger=True),
    "le": _compare("le"),
    "lt": _compare("lt"),
    "eq": _compare("eq"),
    "logical_and": _connective(FALSE),
    "logical_or": _connective(TRUE),
    "logical_not": _not,
    "where": _where,
    "cast": _cast,
}
