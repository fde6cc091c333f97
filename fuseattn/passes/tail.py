"""The copies and casts after the second matmul that the kernel can make as it writes its result."""

from __future__ import annotations

import torch

from .operands import FLOATS
from .trace import Value

_RESHAPES = ("view", "_unsafe_view", "reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "alias", "detach")


def tail_of(result: Value) -> list[Value]:
    """The chain of views, copies and casts that alone reads a result, up to its last copy."""
    chain: list[Value] = []
    value = result
    while not value.escapes and len(users := list(value.live_users())) == 1 and _continues(users[0], value):
        chain.append(value := users[0])
    while chain and chain[-1].name in _RESHAPES:
        chain.pop()
    return chain


def _continues(user: Value, value: Value) -> bool:
    if user.op is None or user.step.node.graph is not value.step.node.graph or user.fake.device != value.fake.device:
        return False
    if user.name == "_to_copy":  # a cast from 16 bits would lose the rounding to them
        return user.dtype in FLOATS and value.dtype in (user.dtype, torch.float32)
    return user.name in (*_RESHAPES, "clone") and user.dtype == value.dtype
