"""The operators after the second matmul that the kernel can apply as it writes its result."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from ...ir.build import substitute
from ...ir.expr import WEIGHTED, Expr
from ..index import pointwise, views
from ..index.builder import loaded_values
from ..index.lowering import Lowering
from ..index.maps import Index, Indexer, Variable, variables_in
from ..index.pointwise import Unsupported
from ..sharding.placements import distributed
from ..trace.values import Value
from .elementwise import ElementwiseBuilder, can_be_read_at, owned_by, unrounded
from .operands import FLOATS

RESHAPES = ("view", "_unsafe_view", "reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "alias", "detach")


def layout_chain(result: Value) -> list[Value]:
    """The chain of views, copies and casts that alone reads a result, up to its last copy."""
    chain: list[Value] = []
    value = result
    # A call that goes on to multiply by a parameter, as `linear` does after its copy, must keep its gradient.
    while (user := only_user(value)) and only_moves(user, value) and user.step.needs_grad <= value.step.needs_grad:
        chain.append(value := user)
    while chain and chain[-1].name in RESHAPES and not _restores_shards(chain[-1]):
        chain.pop()
    return chain


def _restores_shards(view: Value) -> bool:
    """`matmul` flattens the batch with sharded heads, and only its final view separates them again."""
    return distributed(view) is not None and view.step is view.inputs[0].step


def arithmetic_in(epilogue: Iterable[Value]) -> list[Value]:
    return [value for value in epilogue if value.name not in (*RESHAPES, "clone", "_to_copy")]


def only_user(value: Value) -> Value | None:
    users = list(value.live_users())
    if value.escapes or len(users) != 1 or users[0].op is None:
        return None
    beside = users[0].step.node.graph is value.step.node.graph and users[0].fake.device == value.fake.device
    return users[0] if beside else None


def only_moves(user: Value, value: Value) -> bool:
    if user.name == "_to_copy":  # a cast from 16 bits would lose the rounding to them
        return user.dtype in FLOATS and value.dtype in (user.dtype, torch.float32)
    return user.name in (*RESHAPES, "clone") and user.dtype == value.dtype


@dataclass(frozen=True)
class Epilogue:
    expr: Expr  # of WEIGHTED, which here stands for the attention's own result
    absorbed: frozenset[Value]

    def after(self, output: Expr, lower: Lowering) -> Expr:
        return substitute(lower(self.expr), {WEIGHTED: output})


def build_epilogue(
    indexer: Indexer,
    result: Value,
    epilogue: Sequence[Value],
    indices: dict[Value, Index],
    features: Collection[Variable],
) -> Epilogue | None:
    """None if it has no expression, or reads what the kernel cannot."""
    rows = set(variables_in(indices[result])) - set(features)
    sides = {source for value in epilogue for source in value.inputs} - {result, *epilogue}
    builder = ElementwiseBuilder(indexer, owned_by(epilogue, sides), rows)
    expr = WEIGHTED
    for before, value in zip((result, *epilogue), epilogue, strict=False):
        is_cast_by_store = value is epilogue[-1] and value.name == "_to_copy"
        if pointwise.is_pointwise(value) and not is_cast_by_store:
            builder.built[before, views.broadcast(indices[value], before)] = expr
            try:
                expr = pointwise.translate(value, functools.partial(builder.argument, index=indices[value]))
            except Unsupported:
                return None
    if not can_be_read_at(loaded_values(expr), epilogue[-1].step, result):
        return None
    return Epilogue(unrounded(expr), frozenset(builder.absorbed))
