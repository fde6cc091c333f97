"""The operators after the second matmul that the kernel can apply as it writes its result."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .contractions import as_contraction, nearby
from .lift import can_follow
from .normalisers import SOFTMAXES
from .operands import FLOATS
from .placements import distributed
from .pointwise import is_pointwise
from .trace import Step, Value

_RESHAPES = ("view", "_unsafe_view", "reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "alias", "detach")
_MAX_LENGTH = 32
_MAX_DISTANCE = 16


def tail_of(result: Value) -> list[Value]:
    """The chain of views, copies and casts that alone reads a result, up to its last copy."""
    chain: list[Value] = []
    value = result
    while (user := _only_user(value)) and _moves(user, value):
        chain.append(value := user)
    while chain and chain[-1].name in _RESHAPES and not _restores_shards(chain[-1]):
        chain.pop()
    return chain


def _restores_shards(view: Value) -> bool:
    """`matmul` merges the batch with sharded heads, and only the view that it ends with parts them again."""
    return distributed(view) is not None and view.step is view.inputs[0].step


def longer_tails(result: Value, before: Step | None) -> list[list[Value]]:
    """The chains that also hold arithmetic, such as a gate or a residual add, longest first.

    They end `before` the next attention, so that sites are still replaced in the order in which they run.
    """
    chain: list[Value] = []
    tails: list[list[Value]] = []
    value = result
    while len(chain) < _MAX_LENGTH and (user := _only_user(value)) and (not before or user.step.number < before.number):
        if not (_moves(user, value) or (_computes(user, value) and not _serves_another_attention(user, value))):
            break
        chain.append(value := user)
        # A wider result would cost the kernel its fastest store.
        if user.name not in _RESHAPES and user.dtype.itemsize <= result.dtype.itemsize and arithmetic_in(chain):
            tails.insert(0, list(chain))
    return tails


def arithmetic_in(tail: Iterable[Value]) -> list[Value]:
    return [value for value in tail if value.name not in (*_RESHAPES, "clone", "_to_copy")]


def _only_user(value: Value) -> Value | None:
    users = list(value.live_users())
    if value.escapes or len(users) != 1 or users[0].op is None:
        return None
    beside = users[0].step.node.graph is value.step.node.graph and users[0].fake.device == value.fake.device
    return users[0] if beside else None


def _moves(user: Value, value: Value) -> bool:
    if user.name == "_to_copy":  # a cast from 16 bits would lose the rounding to them
        return user.dtype in FLOATS and value.dtype in (user.dtype, torch.float32)
    return user.name in (*_RESHAPES, "clone") and user.dtype == value.dtype


def _computes(user: Value, value: Value) -> bool:
    fresh = user not in user.memory.writes and not user.step.needs_grad
    return is_pointwise(user) and fresh and user.shape == value.shape and user.dtype in FLOATS


def _serves_another_attention(user: Value, value: Value) -> bool:
    """Whether it is half of a matmul written as a product and a sum, or reads scores that are yet to be fused."""
    if any(found and user in found.values for found in map(as_contraction, user.live_users())):
        return True
    sides = [side for side in user.inputs if side is not value]
    earlier = nearby(sides, lambda x: () if x.replaced or as_contraction(x) else x.inputs, _MAX_DISTANCE)
    products = [x for x in earlier if not x.replaced and as_contraction(x)]
    later = nearby(products, lambda x: x.live_users() if x in products or can_follow(x) else (), _MAX_DISTANCE)
    return any(x.name in (*SOFTMAXES, "_log_softmax", "exp") for x in later)
