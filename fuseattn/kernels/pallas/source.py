"""Divides a site's expressions between a kernel and XLA, and prints the kernel's share.

A kernel cannot index HBM by a vector, so it loads nothing itself. XLA computes its *inputs*, and the pipeline brings
a block of each with every tile. An input never has more elements than a vector along each length would, or than the
tensor that it reads, unless the queries are few.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...cost.decisions import FEW_QUERIES
from ...ir.analysis.scores import reads_only_distance
from ...ir.expr import Expr, walk
from ...ir.primitives import SOFTMAX_STATE
from .integers import is_wide
from .printer import function_text
from .tiling import Tiling

_OF_THE_KERNEL = frozenset({"score", *SOFTMAX_STATE})


@dataclass(frozen=True)
class Input:
    expr: Expr
    by_distance: bool  # if so, it is a load that depends on `key - query` alone, and comes in `Windows`


@dataclass(frozen=True)
class KernelSource:
    text: str  # functions of a `device.tiles.Tile`
    inputs: tuple[Input, ...]
    narrows_integers: bool  # whether the kernel holds in 32 bits an integer that the spec's types let pass them


def kernel_source(functions: Mapping[str, Expr | None], tiling: Tiling) -> KernelSource:
    roots = {name: root for name, root in functions.items() if root is not None}
    fetched = {expr for expr in walk(*roots.values()) if _is_input(expr, tiling)}
    nodes = walk(*roots.values(), closed=fetched)
    inputs = [expr for expr in nodes if expr in fetched]
    return KernelSource(
        "\n".join(function_text(name, root, inputs) for name, root in roots.items()),
        tuple(Input(expr, _is_by_distance(expr, tiling)) for expr in inputs),
        any(map(is_wide, nodes)),
    )


def _is_input(expr: Expr, tiling: Tiling) -> bool:
    if expr.op == "load":
        return True
    if expr.is_const or expr.reads & _OF_THE_KERNEL or is_matrix(expr):
        return False
    # The kernel knows each key's position, and each query's unless the rows are packed.
    return expr.reads not in ({"key"}, {"key" if tiling.config.packed else "query"})


def is_matrix(expr: Expr) -> bool:
    return {"query", "key"} <= expr.reads


def _is_by_distance(expr: Expr, tiling: Tiling) -> bool:
    return is_matrix(expr) and tiling.sizes.query > FEW_QUERIES and reads_only_distance(expr)


def can_hold(load: Expr, tiling: Tiling, tensor_sizes: Sequence[int]) -> bool:
    """Whether an array may have an element for each place that reads the load."""
    if not is_matrix(load) or tiling.sizes.query <= FEW_QUERIES:
        return True
    return math.prod(tiling.sizes.read_by(load)) <= tensor_sizes[load.slot]
