"""The operators on JAX arrays. The modules here import JAX, so they wait for the first of torchax's tensors."""

from __future__ import annotations

import functools


@functools.cache
def define_in_torchax() -> None:
    import torchax

    from .operators import DEFINITIONS

    for operator, definition in DEFINITIONS.items():
        torchax.default_env().override_op_definition(operator, definition)
