"""Registers an operator's backward formula, and has it carry tangents or else refuse them.

`torch.library.register_autograd` drops the tangent of a dual tensor without a word, and has no place for a check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.text import parse_spec
from ..torch_private.autograd import autograd_kernel, is_in_dual_level, unpack_dual
from ..torch_private.operators import list_positions

TANGENT_RULES: dict[str, Callable[..., Any]] = {}  # by an operator's name. Each takes its arguments, as dual tensors
_SPEC = 5  # its place among those


def register_autograd(
    library: torch.library.Library,
    name: str,
    backward: Callable[..., Any],
    setup_context: Callable[..., Any] | None = None,
) -> None:
    operator = getattr(torch.ops.fuseattn, name).default
    kernel, lists = autograd_kernel(operator, backward, setup_context), list_positions(operator)

    def checked(keys: torch.DispatchKeySet, *args: Any) -> Any:
        # AOTInductor passes None for an empty list, which the dispatcher would refuse to pass on.
        args = tuple([] if x is None and n in lists else x for n, x in enumerate(args))
        has_rule = name in TANGENT_RULES and parse_spec(args[_SPEC]).passes_tangents
        if not ((has_rule or is_in_dual_level()) and _has_tangent(args)):  # `torch.func.jvp` opens a level too
            return kernel(keys, *args)
        if not has_rule:
            raise NotImplementedError("this fused attention has no forward-mode derivative: run the unfused model")
        return TANGENT_RULES[name](*args)

    library.impl(name, checked, "Autograd", with_keyset=True)


def _has_tangent(argument: Any) -> bool:
    if isinstance(argument, (list, tuple)):
        return any(map(_has_tangent, argument))
    return isinstance(argument, Tensor) and unpack_dual(argument)[1] is not None
