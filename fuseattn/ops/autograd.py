"""Registers an operator's backward formula, and has it refuse the tangents that it cannot carry.

`torch.library.register_autograd` drops the tangent of a dual tensor without a word, and has no place for a check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..torch_private.autograd import autograd_kernel, is_in_dual_level
from ..torch_private.operators import list_positions


def register_autograd(
    library: torch.library.Library,
    name: str,
    backward: Callable[..., Any],
    setup_context: Callable[..., Any] | None = None,
) -> None:
    operator = getattr(torch.ops.fuseattn, name).default
    kernel, lists = autograd_kernel(operator, backward, setup_context), list_positions(operator)

    def checked(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if is_in_dual_level() and any(map(_has_tangent, args)):  # `torch.func.jvp` opens a level too
            raise NotImplementedError("fused attention has no forward-mode derivative: run the unfused model for that")
        # AOTInductor passes None for an empty list, which the dispatcher would refuse to pass on.
        return kernel(keys, *[[] if x is None and n in lists else x for n, x in enumerate(args)])

    library.impl(name, checked, "Autograd", with_keyset=True)


def _has_tangent(argument: Any) -> bool:
    if isinstance(argument, (list, tuple)):
        return any(map(_has_tangent, argument))
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
