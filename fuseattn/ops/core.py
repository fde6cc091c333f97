"""The forward and backward kernels of a site that trains, as operators. Their spec is an `ir.training.core`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.derivatives import derivative, learned_loads, reached
from ..ir.evaluate import Captured
from ..ir.expr import SCORE
from ..ir.text import parse_policy, parse_spec
from ..kernels.backward.call import Backward
from ..kernels.call import Call, slot_names
from ..runtime.shortcuts import Invocation, Request
from .attention import SITE_ARGUMENTS, empty_results, forward_request
from .autograd import register_autograd
from .registry import TAGS, define, library


def _empty_forward(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *site, copies = args
    out, statistics = empty_results(q, k, v, *site)
    return out, statistics, torch.empty_like(out) if copies else out.new_empty(0)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    schedule: Tensor | None,
    tile: Sequence[int],
    copies: bool,
) -> Invocation:
    tensors, scalars, tile = tensors or (), scalars or (), tile or ()

    def request() -> Request:
        site = q, k, v, tensors, scalars, spec, schedule, tile
        names = "out", "row_out", "copy" if copies else "no_copy"
        return forward_request(dict(zip(names, _empty_forward(*site, copies), strict=True)), *site)

    return Invocation(("forward", spec, copies, (*scalars,), *tile), (q, k, v, schedule, *tensors), request)


def empty_gradient(operand: Tensor) -> Tensor:
    """In the operand's order in memory, so that the views that led to it can be undone with no copy."""
    strides = operand.stride()
    order = sorted(range(4), key=lambda axis: (bool(strides[axis] != 0), -strides[axis]))
    return torch.empty_permuted(operand.shape, (*order, 4), dtype=operand.dtype, device=operand.device)


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], *args: Any) -> list[Tensor]:
    """The gradients that the last argument asks for, among those of Q, K, V and the tensors."""
    return [
        empty_gradient(tensor) if n < 3 else tensor.new_empty(tensor.shape)
        for n, tensor in enumerate((q, k, v, *tensors))
        if args[-1][n]
    ]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    scalars: Sequence[int],
    spec: str,
    out: Tensor,
    statistics: Tensor,
    d_out: Tensor,
    d_statistics: Tensor | None,
    wanted: Sequence[bool],
) -> Invocation:
    d_sum = None if d_statistics is None else d_statistics[..., 1:2]

    def request() -> Request:
        differentiated = "q", "k", "v", *slot_names(tensors)
        names = [f"d_{name}" for name in itertools.compress(differentiated, wanted)]
        gradients = dict(zip(names, empty_gradients(q, k, v, tensors, wanted), strict=True))
        if not out.numel():
            return Request(None, (), {name: gradient.zero_() for name, gradient in gradients.items()})
        d_q, d_k, d_v, *d_tensors = (gradients.get(f"d_{name}") for name in differentiated)
        forward = Call(parse_spec(spec), parse_policy(spec), q, k, v, Captured(tensors, scalars), out, statistics)
        learned = {slot: gradient for slot, gradient in enumerate(d_tensors) if gradient is not None}
        inputs = *differentiated, "out", "row_out", "d_out", "d_sum"
        return Request(Backward(forward, d_out, d_sum, d_q, d_k, d_v, learned), inputs, gradients)

    given = q, k, v, *tensors, out, statistics, d_out, d_sum
    return Invocation(("backward", spec, (*scalars,), *wanted), given, request)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, tensors, ctx.scalars, ctx.spec, _, _, copies = inputs
    out, statistics, copy = output
    ctx.save_for_backward(q, k, v, copy if copies else out, statistics, *tensors)
    ctx.mark_non_differentiable(copy)
    ctx.set_materialize_grads(False)


@torch.compiler.disable
def _differentiate(ctx: Any, d_out: Tensor | None, d_statistics: Tensor | None, _: None) -> tuple[Any, ...]:
    return gradients_by(torch.ops.fuseattn.attention_backward, (), ctx, d_out, d_statistics)


def gradients_by(
    backward: Callable[..., list[Tensor]],
    further: Sequence[Any],
    ctx: Any,
    d_out: Tensor | None,
    d_statistics: Tensor | None,
) -> tuple[Any, ...]:
    """Of a core's arguments. `further` ones follow the spec among those of `backward`."""
    q, k, v, out, statistics, *tensors = ctx.saved_tensors
    score = parse_spec(ctx.spec).score
    learned = {load.slot for load in learned_loads(score)}
    wanted = [
        *(needed and bool(derivative(score, SCORE).factor) for needed in ctx.needs_input_grad[:2]),
        ctx.needs_input_grad[2] and d_out is not None,
        *(needed and slot in learned for slot, needed in enumerate(ctx.needs_input_grad[3])),
    ]
    d_out = torch.zeros_like(out, dtype=v.dtype) if d_out is None else d_out.to(v.dtype)
    site = (q, k, v, tensors, ctx.scalars, ctx.spec)
    found = iter(backward(*site, *further, out, statistics, d_out, d_statistics, wanted))
    d_q, d_k, d_v, *d_tensors = (next(found) if is_wanted else None for is_wanted in wanted)
    if any(expr.op == "score" for expr in reached(score)):  # a zero scale gives zeros, and not None as a detach does
        d_q, d_k = (torch.zeros_like(x) if d is None and x.requires_grad else d for d, x in ((d_q, q), (d_k, k)))
    others: Iterable[Any] = (
        [] if isinstance(needed, list) and not needed else None for needed in ctx.needs_input_grad[4:]
    )
    return d_q, d_k, d_v, d_tensors, *others


def no_second_derivative(*_: object) -> None:
    raise NotImplementedError("fused attention has no second derivative: run the unfused model for that")


define(
    f"attention_forward({SITE_ARGUMENTS}, Tensor? schedule, int[] tile, bool copies) -> (Tensor, Tensor, Tensor)",
    _forward,
    _empty_forward,
)
define(
    f"attention_backward({SITE_ARGUMENTS}, Tensor out, Tensor statistics, Tensor d_out, Tensor? d_statistics,"
    " bool[] wanted) -> Tensor[]",
    _backward,
    empty_gradients,
    is_backward=True,
)
# Inductor removes a plain clone, and would then save the very input that the graph overwrites.
library.define("copy(Tensor x) -> Tensor", tags=TAGS)
library.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("fuseattn::copy", torch.empty_like, lib=library)
register_autograd(library, "attention_forward", _differentiate, _save)
register_autograd(library, "attention_backward", no_second_derivative)
register_autograd(library, "copy", lambda _, gradient: gradient)
