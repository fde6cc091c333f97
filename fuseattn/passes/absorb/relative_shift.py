"""Has a matmul whose result a score reads along its diagonals, as in Transformer-XL, give only what is read.

That is about half of it, in rows that TMA can fetch. The shifted rows of the whole result are never aligned for that.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch

from ...ir.build import apply, rewrite
from ...ir.expr import INDEX_LIMIT, Expr, const, find, index, load, scalar, walk
from ...torch_private.operators import OpOverload
from ..index.lowering import Slots
from ..match.result import Attention, Match
from ..trace.sizes import Sizes, plain, quotient
from ..trace.values import Memory, Size, Value

aten = torch.ops.aten
_LEAST_QUERIES = 128  # a tile of the kernel takes every eighth one
_QUERY, _KEY = sympy.symbols("query key")


def with_shifted_products(found: Match, sizes: Sizes) -> Match:
    if len(found.attentions) > 1 or sizes.example(found.attentions[0].axes.size("query")) < _LEAST_QUERIES:
        return found
    for read in find(found.attentions[0].spec.score, lambda expr: expr.op == "load"):
        (attention,) = found.attentions
        is_own_matmul = _is_plain_matmul(attention.slots.tensors[read.slot]) and _has_no_other_reader(read, found)
        if is_own_matmul and (first := _first_column(read, attention)) is not None:
            found = replace(found, attentions=(_shifted(attention, read, first, sizes),))
    return found


def _is_plain_matmul(value: Value) -> bool:
    is_matmul = value.name in ("mm", "bmm") and value.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_matmul and all(operand.dtype == value.dtype for operand in value.inputs)


def _has_no_other_reader(read: Expr, found: Match) -> bool:
    (attention,) = found.attentions
    if any(x.op == "load" and x.slot == read.slot and x is not read for x in walk(*attention.spec.roots)):
        return False
    followed = [attention.slots.tensors[read.slot]]
    for value in followed:  # the loop appends to it
        users = [user for user in value.live_users() if user not in found.region and user not in followed]
        if value.escapes or not found.bypassed.issuperset(users):
            return False
        followed += users
    return True


def _first_column(read: Expr, attention: Attention) -> Size | None:
    """If the column is `first + key - query`, and the row is the query plus a multiple of their number."""
    *outer, row, column = read.args
    queries, rows = attention.axes.size("query"), attention.slots.tensors[read.slot].shape[-2]
    start, first = (
        plain(_polynomial(at, attention.slots) - varying) for at, varying in ((row, _QUERY), (column, _KEY - _QUERY))
    )
    symbols = sympy.Tuple(*attention.slots.scalars).free_symbols
    is_fixed = sympy.sympify(first).free_symbols <= symbols and not sympy.sympify(start).has(_QUERY, _KEY)
    is_whole = quotient(start, queries) is not None and quotient(rows, queries) is not None
    return first if is_fixed and is_whole and not any(at.reads & {"query", "key"} for at in outer) else None


def _polynomial(at: Expr, slots: Slots) -> sympy.Expr:
    """Whatever is no sum or product is an unknown function of the axes that it reads."""
    done: dict[Expr, sympy.Expr] = {}
    for n, expr in enumerate(walk(at)):
        args = [done[arg] for arg in expr.args]
        if expr.op in ("add", "sub", "mul") and expr.dtype.is_int:
            done[expr] = args[0] * args[1] if expr.op == "mul" else args[0] + args[1] * (1 if expr.op == "add" else -1)
        elif expr.op == "scalar" or (expr.is_const and expr.dtype.is_int):
            done[expr] = sympy.sympify(slots.scalars[expr.slot] if expr.op == "scalar" else expr.number)
        elif expr.op in ("query", "key"):
            done[expr] = sympy.Symbol(expr.op)
        else:
            done[expr] = sympy.Function(f"f{n}")(*map(sympy.Symbol, sorted(expr.reads)), sympy.Dummy())
    return done[at]


def _shifted(attention: Attention, read: Expr, first: Size, sizes: Sizes) -> Attention:
    slots = Slots([*attention.slots.tensors], [*attention.slots.scalars])
    product, lengths = slots.tensors[read.slot], [attention.axes.size(axis) for axis in ("query", "key")]
    left, right = product.args[:2]
    table = _after(product, aten.contiguous.default, _after(product, aten.transpose.int, right, -2, -1))
    numbers = map(sizes.as_number, (first, *lengths))
    slots.tensors[read.slot] = _after(product, torch.ops.fuseattn.shifted_products.default, left, table, *numbers)
    *outer, row, _ = read.args
    query, key = (
        index(axis, n if isinstance(n, int) else INDEX_LIMIT) for axis, n in zip(("query", "key"), lengths, strict=True)
    )
    queries = const(lengths[0]) if isinstance(lengths[0], int) else scalar(slots.scalar(lengths[0]), positive=True)
    group = apply("floor_divide", rewrite(row, lambda expr: const(0) if expr.op == "query" else None), queries)
    new = load(read.slot, read.dtype, (*outer, group, query, key))
    score = rewrite(attention.spec.score, lambda expr: new if expr is read else None)
    return replace(attention, spec=replace(attention.spec, score=score), slots=slots)


def _after(product: Value, operator: OpOverload, *args: Any) -> Value:
    """A value that the program does not compute. No FX node holds it, so the rewrite emits one."""
    fake = operator(*(x.fake if isinstance(x, Value) else x for x in args))
    return Value(operator.name(), operator, args, {}, None, fake, Memory(), product.step, product.position)
