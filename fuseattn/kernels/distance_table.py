"""Tabulates a costly function of the distance from query to key, such as T5's bias, ahead of the attention."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..ir.evaluate import Captured
from ..ir.scores import distance_function
from .call import Call
from .generated import flatten, signature_of, table_function, varying_places, with_varying
from .launcher import Launcher, Varying

_BLOCK = tl.constexpr(256)


@triton.jit
def fuseattn_tabulate(table: tl.tensor, sizes: tl.tuple, captured: tl.tuple, function: tl.constexpr) -> None:
    heads, groups, blocks = sizes
    owner = tl.program_id(0) // blocks
    at = (owner // groups // heads, owner // groups % heads, owner % groups)
    length = captured[0] + captured[1] - 1
    place = tl.minimum(tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK), length - 1)
    distance = place - (captured[0] - 1)
    entries = function.entry(at, tl.maximum(-distance, 0), tl.maximum(distance, 0), captured)
    tl.store(table + owner.to(tl.int64) * length + place, entries)


def prepare_table(like: Call) -> Callable[[Call], Captured]:
    """Gives what a call captures, with its table as the last tensor if it needs one."""
    function = distance_function(like.spec.score)
    if function is None:
        return lambda call: call.captured
    outer = [
        size if axis in function.reads else 1
        for axis, size in zip(("batch", "head", "group"), like.q.shape, strict=False)
    ]
    blocks = triton.cdiv(like.q.shape[3] + like.planned_keys - 1, _BLOCK.value)
    generated = table_function(function, signature_of(like.captured))
    tabulate = Launcher(fuseattn_tabulate, outer[0] * outer[1] * outer[2] * blocks, varies=like.grows)
    sizes = (*outer[1:], Varying(blocks) if like.grows else blocks)
    places = varying_places((function,), signature_of(like.captured)) if like.grows else ()

    def with_table(call: Call) -> Captured:
        lengths = (call.q.shape[3], call.k.shape[3])
        table = call.q.new_empty((*outer, sum(lengths) - 1), dtype=torch.float32)
        captured = with_varying(flatten((*lengths, 1), call.captured), places, len(call.captured.scalars))
        tabulate(table, sizes, captured, generated)
        return Captured([*call.captured.tensors, table], call.captured.scalars)

    return with_table
