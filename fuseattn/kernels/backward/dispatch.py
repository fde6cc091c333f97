"""Plans a backward call and runs it. A kernel that cannot be built gives way, with a warning, to the next best."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from ...cost.backward import choose_backward
from ...cost.gpus import Gpu
from ...cost.problem import Problem
from .. import dispatch
from ..layouts import readable_by_tma
from . import blockwise
from .call import Backward

_prepared: dict[Hashable, Callable[[Backward], None]] = {}


def run_backward(call: Backward) -> None:
    if not dispatch.runs_kernels(call.d_out.device):
        blockwise.run(call)
    elif dispatch.must_widen(call.forward):
        _run_widened(call)
    else:
        with dispatch.launching_on(call.d_out):
            if launch := _prepared.get(key := _likeness(call)):
                launch(call)
            else:
                _run_first(call, key)


def _likeness(call: Backward) -> Hashable:
    tensors = (call.forward.out, call.forward.row_out, call.d_out, call.d_sum)
    layouts = [None if tensor is None else dispatch.layout_of(tensor) for tensor in tensors]
    wanted = (*(gradient is None for gradient in (call.d_q, call.d_k, call.d_v)), *call.d_tensors)
    return dispatch.likeness(call.forward), wanted, torch.are_deterministic_algorithms_enabled(), *layouts


def _run_first(call: Backward, key: Hashable) -> None:
    forward = call.forward
    # With no dK, the portable kernels have less to do. Neither family cares how the forward result is stored.
    problem = dispatch.problem_of(replace(forward, out=call.d_out if call.d_k is None else call.d_k))
    tma = problem.tma and call.d_k is not None and forward.v.shape[4] % 8 == 0
    problem = replace(problem, tma=tma and (readable_by_tma(call.d_out) or forward.k.shape[3] > 128))
    if len(_prepared) >= dispatch.MAX_PREPARED:
        _prepared.clear()
    if not dispatch.try_kernels(
        ("backward", forward.spec), forward, problem, functools.partial(_launch_new, call, key)
    ):
        blockwise.run(call)


def _launch_new(call: Backward, key: Hashable, problem: Problem, gpu: Gpu) -> None:
    from .launch import prepare

    launch = prepare(call, choose_backward(problem, gpu, torch.are_deterministic_algorithms_enabled()), gpu)
    launch(call)
    _prepared[key] = launch


def _run_widened(call: Backward) -> None:
    def wide(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.empty_like(gradient, dtype=torch.float32)

    d_tensors = {slot: torch.empty_like(d, dtype=torch.float32) for slot, d in call.d_tensors.items()}
    forward = dispatch.widened(call.forward)
    widened = Backward(
        forward, call.d_out.float(), call.d_sum, wide(call.d_q), wide(call.d_k), wide(call.d_v), d_tensors
    )
    run_backward(widened)
    for gradient, computed in zip(call.gradients, widened.gradients, strict=True):
        gradient.copy_(computed)
