"""What the launches of both kernel families share.

A launch is prepared once for a call's shapes and strides, and then serves every call like it. It keeps no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..cost.problem import Plan
from ..ir.expr import Expr
from .call import Call
from .generated import Generated, flatten, signature_of, site_functions

Launch = Callable[[Call], None]


class Launcher:
    """Launches a kernel through Triton's dispatch the first time, and directly after that."""

    def __init__(self, kernel: Any, programs: int, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, 1, 1), options
        self._compiled: Any = None

    def __call__(self, *args: Any) -> None:
        if self._compiled is None:
            self._compiled = self._kernel[self._grid](*args, **self._options)  # None in the interpreter
        else:
            self._compiled[self._grid](*args)


def with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()


def functions_of(call: Call, staged: Expr | None = None) -> Generated:
    return site_functions(call.spec, signature_of(call.captured), call.q.element_size() == 2, staged)


def captured_argument(call: Call) -> tuple[Any, ...]:
    return flatten((call.q.shape[3], *call.v.shape[3:]), call.captured)


def schedule_argument(call: Call) -> tuple[Any, ...]:
    if call.schedule is None:
        return (0,)
    table = call.schedule.table
    return table, *(stride * (size > 1) for size, stride in zip(table.shape[:4], table.stride(), strict=False))


def walk_constants(call: Call, plan: Plan) -> tuple[int, int, bool, int, int]:
    """The first fields of either family's `Tiles`."""
    rows, keys = (call.schedule.rows, call.schedule.keys) if call.schedule else (0, 0)
    return plan.rows, plan.keys, call.k.shape[3] % (keys or plan.keys) != 0, rows, keys
