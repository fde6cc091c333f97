"""Defines an operator that launches kernels, with two more ways in for callers that need no autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..runtime.call_sites import entry_point
from ..runtime.shortcuts import Invocation, serve
from ..torch_private.launch import operators_are_observed
from ..torch_private.operators import OpOverload

library = torch.library.Library("fuseattn", "DEF")
# Attributes of each of these operators. The first takes its arguments; for the second, see `runtime/call_sites.py`.
DIRECT, AT_CALL_SITE = "direct", "at_call_site"
DIRECT_OPERATORS: dict[OpOverload, Callable[..., Invocation]] = {}
# Without it Inductor may expand a broadcast mask to its full size.
TAGS = (torch.Tag.needs_exact_strides,)


def define(schema: str, invoke: Callable[..., Invocation], fake: Callable[..., Any], is_backward: bool = False) -> None:
    """`invoke` must take its arguments by the schema's names too. AOTInductor gives it None for an empty list."""
    name, returns = library.define(schema, tags=TAGS), schema.rpartition("-> ")[2]

    def run(*args: Any, **kwargs: Any) -> Any:
        results, _ = serve(invoke(*args, **kwargs))
        return results[0] if returns == "Tensor" else results if returns == "Tensor[]" else tuple(results)

    def direct(*args: Any, **kwargs: Any) -> Any:
        return (operator if operators_are_observed() else run)(*args, **kwargs)

    # A compiled function may call `backward`, and Dynamo would then trace this.
    library.impl(name, torch.compiler.disable(run) if is_backward else run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuseattn::{name}", fake, lib=library)
    operator = getattr(torch.ops.fuseattn, name).default
    setattr(operator, DIRECT, direct)
    setattr(operator, AT_CALL_SITE, entry_point(operator, invoke, has_one_result=returns == "Tensor"))
    DIRECT_OPERATORS[operator] = invoke
