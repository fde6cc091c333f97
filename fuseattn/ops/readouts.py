"""The operators of a second pass over a site's scores: sums of any function of them, and that function in full."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ir.analysis.masks import find_mask
from ..ir.derivatives import derivative, learned_loads
from ..ir.dtypes import FROM_TORCH, TORCH_DTYPES
from ..ir.evaluate import Captured
from ..ir.expr import SCORE, const, scalar
from ..ir.readouts import summing, times_matrix, transposed
from ..ir.spec import Spec
from ..ir.text import mask_text, parse_policy, parse_spec, spec_text
from ..ir.training import core
from ..kernels.call import Matrix, slot_names
from ..kernels.common.layouts import sizes_read
from ..runtime.shortcuts import Invocation, Request
from .attention import check_captured
from .autograd import register_autograd
from .registry import define, library

_ARGUMENTS = "Tensor q, Tensor k, Tensor[] tensors, SymInt[] scalars, str spec"
_NARROWEST = 16  # features of a matmul


def _without_values(spec: Spec, k: Tensor) -> tuple[Spec, Tensor]:
    """The kernels multiply by some V, so they get the cheapest: a slice of K."""
    return replace(summing(spec), dtype=FROM_TORCH[k.dtype]), k.detach()[..., :_NARROWEST]


def _weight_sums(
    q: Tensor, k: Tensor, tensors: Sequence[Tensor], scalars: Sequence[int], spec: str, axis: int, tile: Sequence[int]
) -> Tensor:
    """Over axis 3 or 4 of (batch, head, group, query, key), in float32. With a `tile`, the mask is scanned first."""
    site, heads = parse_spec(spec), q.shape[1:3]
    if axis == 3:
        is_static = isinstance(group := q.shape[2], int)
        site = transposed(site, const(group) if is_static else scalar(len(scalars), positive=True))
        scalars = scalars if is_static else [*scalars, group]
        q, k = (x.flatten(1, 2).unsqueeze(2) for x in (k.expand(*q.shape[:3], -1, -1), q))
    site, v = _without_values(site, k)
    schedule = None
    if tile:
        mask, given = find_mask(site.score), [x.detach() for x in tensors]
        sizes = *sizes_read(q.shape, *mask.roots), q.shape[3], k.shape[3]
        schedule = torch.ops.fuseattn.tile_schedule(given, scalars, mask_text(mask), sizes, tile, q.device)
    arguments = q, k, v, tensors, scalars, spec_text(site, parse_policy(spec)), schedule, tile
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, *tensors)):
        sums = torch.ops.fuseattn.trainable_attention(*arguments, False)[1][..., 0]
    else:
        sums = torch.ops.fuseattn.attention(*arguments)[1][..., 0]
    return sums.squeeze(2).unflatten(1, heads).unsqueeze(3) if axis == 3 else sums.unsqueeze(4)


def _empty_matrix(q: Tensor, k: Tensor, tensors: Sequence[Tensor], scalars: Sequence[int], spec: str) -> Tensor:
    if not q.dim() == k.dim() == 5:
        raise ValueError("fuseattn::weights takes operands shaped (batch, head, group, length, feature)")
    return q.new_empty((*q.shape[:4], k.shape[3]), dtype=TORCH_DTYPES[parse_spec(spec).dtype])


def _weights(q: Tensor, k: Tensor, tensors: Sequence[Tensor], scalars: Sequence[int], spec: str) -> Invocation:
    tensors, scalars = tensors or (), scalars or ()

    def request() -> Request:
        out, site, captured = _empty_matrix(q, k, tensors, scalars, spec), parse_spec(spec), Captured(tensors, scalars)
        check_captured(site, captured)
        if q.shape[4] != k.shape[4]:
            raise ValueError(f"fuseattn::weights cannot pair queries {q.shape} with keys {k.shape}")
        keys = k.expand(*q.shape[:2], 1, -1, -1)
        call = Matrix(site, parse_policy(spec), q, keys, keys, captured, out, row_out=out[..., :0])
        return Request(call if out.numel() else None, ("q", "k", *slot_names(tensors)), {"out": out})

    return Invocation(("weights", spec, (*scalars,)), (q, k, *tensors), request)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, tensors, ctx.scalars, ctx.spec = inputs
    ctx.save_for_backward(q, k, *tensors)


@torch.compiler.disable
def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """These are the gradients of the sum of `weights * gradient`."""
    q, k, *tensors = ctx.saved_tensors
    keys = k.expand(*q.shape[:2], 1, -1, -1)
    site, v = _without_values(times_matrix(parse_spec(ctx.spec), len(tensors), FROM_TORCH[gradient.dtype]), keys)
    learned = {load.slot for load in learned_loads(site.score)}
    wanted = [
        *(needed and bool(derivative(site.score, SCORE).factor) for needed in ctx.needs_input_grad[:2]),
        False,
        *(needed and slot in learned for slot, needed in enumerate(ctx.needs_input_grad[2])),
        False,
    ]
    zeros, ones = q.new_zeros((*q.shape[:4], v.shape[4])), q.new_ones((*q.shape[:4], 2), dtype=torch.float32)
    text = spec_text(core(site), parse_policy(ctx.spec))
    arguments = q, keys, v, [*tensors, gradient], ctx.scalars, text, zeros, ones, zeros, ones, wanted
    found = iter(torch.ops.fuseattn.attention_backward(*arguments))
    d_q, d_k, _, *d_tensors, _ = (next(found) if is_wanted else None for is_wanted in wanted)
    return d_q, d_k, d_tensors, None if ctx.scalars else [], None


library.define(f"weight_sums({_ARGUMENTS}, int axis, int[] tile) -> Tensor")
library.impl("weight_sums", _weight_sums, "CompositeImplicitAutograd")
define(f"weights({_ARGUMENTS}) -> Tensor", _weights, _empty_matrix)
register_autograd(library, "weights", _differentiate, _save)
