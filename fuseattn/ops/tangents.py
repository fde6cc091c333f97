"""The operators' forward-mode derivatives, for a spec that `passes_tangents`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..ir.dtypes import TORCH_DTYPES
from ..ir.evaluate import Captured, evaluate
from ..ir.expr import AXES, WEIGHTED, Expr
from ..ir.text import parse_policy, parse_spec, spec_text
from ..ir.training import core, output_factor
from ..kernels.call import Schedule, Tangent, slot_names
from ..runtime.shortcuts import Invocation, Request
from ..torch_private.autograd import make_dual, unpack_dual
from .attention import SITE_ARGUMENTS
from .autograd import TANGENT_RULES, register_autograd
from .registry import define, library

_OPERANDS = ("q", "k", "v", "primal", "statistics", "d_q", "d_k", "d_v")


def _empty_tangents(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    primal = args[5]
    return torch.empty_like(primal), q.new_empty((*q.shape[:4], 1), dtype=torch.float32)


def _tangents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None,
    tile: Sequence[int],
    out: Tensor,
    statistics: Tensor,
    d_q: Tensor,
    d_k: Tensor,
    d_v: Tensor,
    slots: Sequence[int],
) -> Invocation:
    """Of the result and of the row's sum. The last `tensors` are the tangents of those in the `slots`."""
    tensors, scalars, tile, slots = tensors or (), scalars or (), tile or (), slots or ()

    def request() -> Request:
        d_out, d_sum = _empty_tangents(q, k, v, tensors, scalars, spec, schedule, tile, out)
        policy = replace(parse_policy(spec), dynamic_kv_len=False)
        scheduled = None if schedule is None else Schedule(schedule, *tile)
        pairs = tuple(zip(slots, range(len(tensors) - len(slots), len(tensors)), strict=True))
        given = {"primal": out, "statistics": statistics, "d_q": d_q, "d_k": d_k, "d_v": d_v, "slots": pairs}
        call = Tangent(parse_spec(spec), policy, q, k, v, Captured(tensors, scalars), d_out, d_sum, scheduled, **given)  # type: ignore[arg-type]
        names = *_OPERANDS, "schedule", *slot_names(tensors)
        return Request(call if out.numel() else None, names, {"out": d_out, "row_out": d_sum})

    inputs = q, k, v, out, statistics, d_q, d_k, d_v, schedule, *tensors
    return Invocation(("tangents", spec, (*scalars,), (*slots,), *tile), inputs, request)


def _of_core(q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], *others: Any) -> tuple[Tensor, ...]:
    duals = [*map(unpack_dual, (q, k, v, *tensors))]
    q, k, v, *tensors = (primal for primal, _ in duals)
    out, statistics, copy = torch.ops.fuseattn.attention_forward(q, k, v, tensors, *others)
    operands = [torch.zeros_like(x) if d is None else d.to(x.dtype) for x, d in duals[:3]]
    loaded = {slot: d.to(x.dtype) for slot, (x, d) in enumerate(duals[3:]) if d is not None}
    site = q, k, v, [*tensors, *loaded.values()], *others[:-1]
    d_out, d_sum = torch.ops.fuseattn.attention_tangents(*site, out, statistics, *operands, [*loaded])
    d_statistics = torch.nn.functional.pad(d_sum, (1, statistics.shape[4] - 2))
    return make_dual(out, d_out), make_dual(statistics, d_statistics), copy


def _of_site(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None = None,
    tile: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """As the core, between torch operators for what the kernel would have absorbed."""
    site, captured = parse_spec(spec), Captured(tensors, scalars)

    def value(expr: Expr, example: Tensor, position: str, **leaves: Tensor) -> Tensor:
        for axis, name in enumerate((*AXES[:3], position, "feature")):
            leaves[name] = torch.arange(example.shape[axis], device=q.device).view(-1, *[1] * (4 - axis))
        return evaluate(expr, leaves, captured, q.device).expand(example.shape)

    q, k, v = (
        x if row is None else value(row, x, position).to(x.dtype)
        for x, row, position in zip((q, k, v), site.operands, ("query", "key", "key"), strict=True)
    )
    k, v = (x.expand(*q.shape[:2], 1, -1, -1) for x in (k, v))
    k = torch.cat([v, k], -1) if site.latent else k
    plain = replace(site, operands=(None, None, None), latent=False)
    is_core = "feature" not in site.output.reads and output_factor(plain) is None
    if not is_core and site.has_softmax:
        plain = replace(plain, output=WEIGHTED)  # the core of any output but a mean is the plain mean
    text = spec_text(core(plain), parse_policy(spec))
    out, statistics, _ = _of_core(q, k, v, tensors, scalars, text, schedule, tile, False)
    state = {"row_max": statistics[..., :1].detach(), "row_sum": statistics[..., 1:2]}
    if not is_core:
        weighted = out.float() * state["row_sum"] if site.has_softmax else out.float()
        out = value(site.output, out, "query", weighted=weighted, **state).to(TORCH_DTYPES[site.dtype])
    rows = [value(expr, state["row_sum"], "query", **state) for expr in site.row_outputs]
    return out, torch.cat(rows, -1) if rows else statistics.detach()[..., :0]


def _no_gradient(*_: object) -> None:
    raise NotImplementedError("the tangent of fused attention has no gradient: detach it, or run the unfused model")


define(
    f"attention_tangents({SITE_ARGUMENTS}, Tensor? schedule, int[] tile, Tensor out, Tensor statistics, Tensor d_q,"
    " Tensor d_k, Tensor d_v, int[] slots) -> (Tensor, Tensor)",
    _tangents,
    _empty_tangents,
)
register_autograd(library, "attention_tangents", _no_gradient)
TANGENT_RULES.update(attention=_of_site, attention_forward=_of_core)
