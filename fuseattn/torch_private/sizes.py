"""Symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.fx.experimental.symbolic_shapes import guard_scalar as guard_scalar
from torch.utils._sympy.functions import FloorDiv as FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def symbolic_expression(number: torch.SymInt) -> sympy.Expr:
    node = number.node
    # torch broadcasts a size such as `s // 4 - 8` once it has guarded that this is one, but keeps the expression.
    if node.has_hint() and node.hint == 1 and is_statically_true(node.shape_env, sympy.Eq(node.expr, 1)):
        return sympy.Integer(1)
    return _without_exact_divisions(node.expr)


@functools.lru_cache(maxsize=4096)
def _without_exact_divisions(expr: sympy.Expr) -> sympy.Expr:
    """torch leaves `s**2 // s` as it is."""

    def divided(top: sympy.Expr, bottom: sympy.Expr) -> sympy.Expr:
        ratio = sympy.cancel(top / bottom) if top.is_polynomial() and bottom.is_polynomial() else None
        return ratio if ratio is not None and sympy.denom(sympy.together(ratio)) == 1 else FloorDiv(top, bottom)

    return expr.replace(FloorDiv, divided)


def has_hint(number: torch.SymFloat | torch.SymBool) -> bool:
    return number.node.has_hint()


def size_hint(shape_env: ShapeEnv, expr: sympy.Basic) -> sympy.Basic:
    """The expression at the example's sizes. It keeps the symbols that depend on data."""
    return expr.xreplace(shape_env.backed_var_to_val)


def is_statically_true(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    return shape_env._maybe_evaluate_static(condition) is sympy.true


def has_declared_ranges(shape_env: ShapeEnv) -> bool:
    """As `mark_dynamic` with bounds gives. A guard that narrows one fails the compile."""
    contexts = (fake.symbolic_context for fake in shape_env.tracked_fakes or ())
    return any(isinstance(x, StrictMinMaxConstraint) for one in contexts for x in getattr(one, "constraint_sizes", ()))


def emit_size(graph: fx.Graph, size: sympy.Expr, symbols: Mapping[sympy.Symbol, fx.Node]) -> Any:
    tracer = fx.proxy.GraphAppendingTracer(graph)
    result = sympy_interp(PythonReferenceAnalysis, {s: fx.Proxy(node, tracer) for s, node in symbols.items()}, size)
    return result.node if isinstance(result, fx.Proxy) else result
