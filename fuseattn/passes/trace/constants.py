"""Evaluates small tensors that depend on no input, to find those that hold a single number throughout.

Such are the document ids that transformers derives, by `diff` and `cumsum`, from positions that are an `arange`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ...ir.dtypes import Number
from ...torch_private import pytree
from ...torch_private.operators import outside_modes
from .values import Value

_MAX_ELEMENTS = 2**22
_MAX_OPERATORS = 48


def uniform_number(value: Value) -> Number | None:
    if (values := _producers(value)) is None:
        return None
    results: dict[Value, torch.Tensor] = {}
    with outside_modes(), torch.autocast("cpu", enabled=False):
        for step in values:
            results[step] = _run(step, results).to(step.dtype)
        flat = results[value].flatten()
        return flat[0].item() if len(flat) and bool((flat == flat[0]).all()) else None


def _producers(root: Value) -> list[Value] | None:
    """None unless they are few, small and independent of the graph's inputs."""
    found, pending = {root}, [root]
    while pending:
        value = pending.pop()
        leaves = pytree.tree_leaves((value.args, value.kwargs, value.shape))
        if not value.is_repeatable or len(found) > _MAX_OPERATORS or any(map(_is_symbolic, leaves)):
            return None
        if math.prod(value.shape) > _MAX_ELEMENTS:
            return None
        fresh = {leaf for leaf in leaves if isinstance(leaf, Value)} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda value: value.position)


def _is_symbolic(leaf: Any) -> bool:
    return isinstance(leaf, (torch.SymInt, torch.SymFloat, torch.SymBool)) or hasattr(leaf, "free_symbols")


def _run(value: Value, results: dict[Value, torch.Tensor]) -> torch.Tensor:
    if value.op is None:
        return torch.full(value.shape, value.args[0], dtype=value.dtype)
    args, kwargs = pytree.tree_map_only(Value, results.__getitem__, (value.args, value.kwargs))
    result = value.op(*args, **(kwargs | {"device": torch.device("cpu")} if "device" in value.named else kwargs))
    return result if value.part is None else result[value.part]
