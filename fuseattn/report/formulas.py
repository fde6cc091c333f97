"""Expressions in Python's notation, for people. Roundings between float types are left out."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..ir.dtypes import DType
from ..ir.expr import Expr, const, walk
from ..ir.table import LARGER, SMALLER, STOP_GRADIENT

_OR, _AND, _NOT, _COMPARISON, _BITS, _SUM, _PRODUCT, _ATOM = range(8)
_INFIX = {
    "logical_or": ("or", _OR),
    "logical_and": ("and", _AND),
    "logical_xor": ("!=", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "lt": ("<", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "bitwise_or": ("|", _BITS),
    "bitwise_and": ("&", _BITS),
    "bitwise_xor": ("^", _BITS),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "div_rn": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
}
_OPPOSITES = {"le": ">", "lt": ">=", "eq": "!="}
_NAMES = {"score": "dot", STOP_GRADIENT: "detach"}
_NAMES |= dict.fromkeys(SMALLER.values(), "min") | dict.fromkeys(LARGER.values(), "max")
_LONGEST_REPEAT = 24  # a longer part that is read twice gets a name, or the text could grow exponentially


class _Term(NamedTuple):
    text: str
    precedence: int = _ATOM
    is_name: bool = False  # of a definition, whose parts must not be spelled out again

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def formula(root: Expr) -> str:
    """Such as `key <= query and tensor0[batch, key]`."""
    order = walk(root)
    readers = Counter(arg for expr in order for arg in expr.args)
    terms: dict[Expr, _Term] = {}
    definitions: list[str] = []
    for expr in order:
        terms[expr] = term = _term(expr, terms)
        if readers[expr] > 1 and len(term.text) > _LONGEST_REPEAT:
            terms[expr] = _Term(f"x{len(definitions)}", is_name=True)
            definitions.append(f"{terms[expr].text} = {term.text}")
    return terms[root].text + (f", with {'; '.join(definitions)}" if definitions else "")


def _term(expr: Expr, terms: dict[Expr, _Term]) -> _Term:
    args = [terms[arg] for arg in expr.args]
    listed = ", ".join(arg.text for arg in args)
    if expr.is_const:
        return _number(expr.number)
    if expr.op == "scalar":
        return _Term(f"size{expr.slot}")
    if expr.op == "load":
        return _Term(f"tensor{expr.slot}" + f"[{listed}]" * bool(args))
    if expr.op == "cast":
        return args[0] if expr.dtype.is_float or expr.args[0].dtype.is_int else _Term(f"int({listed})")
    if expr.op == "logical_not":
        inner = expr.args[0]
        if inner.op in _OPPOSITES and not args[0].is_name:
            return _infix(terms[inner.args[0]], _OPPOSITES[inner.op], _COMPARISON, terms[inner.args[1]])
        return _Term(f"not {args[0].within(_NOT)}", _NOT)
    if expr.op in _INFIX:
        return _shortened(expr, terms) or _infix(args[0], *_INFIX[expr.op], args[1])
    return _Term(_NAMES.get(expr.op, expr.op) + f"({listed})" * bool(args))


def _number(number: float) -> _Term:
    return _Term(f"{number:.4g}" if isinstance(number, float) else str(number))


def _infix(left: _Term, symbol: str, precedence: int, right: _Term) -> _Term:
    chains = precedence not in (_COMPARISON, _BITS)
    regroups = symbol in ("or", "and", "+")
    return _Term(
        f"{left.within(precedence + (not chains))} {symbol} {right.within(precedence + (not regroups))}", precedence
    )


def _shortened(expr: Expr, terms: dict[Expr, _Term]) -> _Term | None:
    """The simplifier's normal forms, as a person would write them."""
    left, right = expr.args
    if expr.op == "add" and (negated := _negated(right, terms)):
        return _infix(terms[left], "-", _SUM, negated)
    if expr.op == "add" and (negated := _negated(left, terms)):
        return _infix(terms[right], "-", _SUM, negated)
    if expr.op == "mul" and right.is_const and right.number == -1:
        return _Term(f"-{terms[left].within(_ATOM)}", _PRODUCT)
    if expr.op == "mul" and right.op == "div" and right.args[0] is const(1.0) and not terms[right].is_name:
        return _infix(terms[left], "/", _PRODUCT, terms[right.args[1]])
    if expr.op == "le" and left.op == "add" and left.args[1] is const(1, DType.INT64) and not terms[left].is_name:
        return _infix(terms[left.args[0]], "<", _COMPARISON, terms[right])
    return None


def _negated(expr: Expr, terms: dict[Expr, _Term]) -> _Term | None:
    """The opposite of a term that begins with a minus."""
    if expr.is_const and expr.number < 0:
        return _number(-expr.number)
    if expr.op == "mul" and expr.args[1].is_const and (factor := expr.args[1].number) < 0 and not terms[expr].is_name:
        return terms[expr.args[0]] if factor == -1 else _infix(terms[expr.args[0]], "*", _PRODUCT, _number(-factor))
    return None
