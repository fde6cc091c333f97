"""What the launches of both kernel families share.

A launch is prepared once for a call's shapes and strides, and then serves every call like it. It keeps no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..cost.problem import Plan
from ..ir.dtypes import FROM_TORCH
from ..ir.expr import Expr
from ..ir.scores import distance_function
from .call import Call
from .distance_table import prepare_table
from .generated import flatten, signature_of, varying_places, with_varying
from .launcher import Varying
from .source import Setting

Launch = Callable[[Call], None]


def with_strides(tensor: Tensor) -> tuple[Tensor | int, ...]:
    return tensor, *tensor.stride()


class SiteArguments:
    """What the generated functions depend on, and for each call the `captured` argument that they take."""

    def __init__(self, like: Call, ragged: bool, staged: Expr | None = None, hopper: bool = False) -> None:
        self._with_table = prepare_table(like)
        signature = signature_of(like.captured)
        self._varying = varying_places((like.spec.score,), signature) if like.grows else ()
        if distance_function(like.spec.score):
            signature = replace(signature, ranks=(*signature.ranks, 4))
            strides = signature.position(len(signature.ranks) - 1) + 1
            self._varying += tuple(range(strides, strides + 3)) if like.grows else ()
        head_sizes, half = (like.k.shape[4], like.v.shape[4]), like.q.element_size() == 2
        self.setting = Setting(signature, head_sizes, half, ragged, staged, hopper, FROM_TORCH[like.v.dtype])
        self.portable_setting = replace(self.setting, staged=None, hopper=False)

    def captured(self, call: Call) -> tuple[Any, ...]:
        flat = flatten((call.q.shape[3], *call.v.shape[3:]), self._with_table(call))
        return with_varying(flat, self._varying, len(call.captured.scalars)) if self._varying else flat


def schedule_argument(call: Call) -> tuple[Any, ...]:
    table, *strides = table_argument(call.schedule.table if call.schedule else None)[:5]
    return table, *(map(Varying, strides) if call.grows else strides)


def table_argument(table: Tensor | None) -> tuple[Any, ...]:
    if table is None:
        return (0,)
    return table, *(stride * (size > 1) for size, stride in zip(table.shape, table.stride(), strict=True))


def walk_constants(call: Call, plan: Plan) -> tuple[int, int, bool, int, int]:
    """The first fields of either family's `Tiles`."""
    rows, keys = (call.schedule.rows, call.schedule.keys) if call.schedule else (0, 0)
    return plan.rows, plan.keys, call.grows or call.k.shape[3] % (keys or plan.keys) != 0, rows, keys
