"""Plans a call and runs it. A kernel that cannot be built gives way, with a warning, to the next best."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..cost.describe import describe
from ..cost.roofline import choose
from ..errors import warn_of_fallback
from ..ir.evaluate import Captured
from ..ir.masks import Mask
from . import blockwise
from .call import Call
from .devices import INTERPRETING, gpu_of, runs_kernels
from .layouts import can_stage, laid_out_for, suits_tma

_broken: set[Hashable] = set()


def run_attention(call: Call) -> None:
    if not (runs_kernels(call.q.device) and _run_kernels(call)):
        blockwise.run(call)


def _run_kernels(call: Call) -> bool:
    if INTERPRETING and any(t.dtype == torch.bfloat16 for t in (call.q, call.v, call.out, *call.captured.tensors)):
        return _run_widened(call)
    gpu = gpu_of(call.q.device)
    itemsize = max(call.q.element_size(), call.v.element_size())
    problem = describe(call.spec, call.q.shape, call.v.shape, itemsize, call.captured.scalars)
    problem = problem if can_stage(call) else replace(problem, staged_itemsize=0)
    schedule_tile = (call.schedule.rows, call.schedule.keys) if call.schedule else None

    def attempt(tma: bool, cautious: bool) -> None:
        from .launch import launch

        allowed = replace(gpu, shared_bytes=gpu.shared_bytes // 3) if cautious else gpu
        plan = choose(replace(problem, tma=tma, schedule_tile=schedule_tile), allowed, call.spec.variant).plan
        launch(laid_out_for(plan, call), plan, gpu)

    attempts = [(False, False, "smaller tiles"), (False, True, "unfused operators")]
    if not INTERPRETING and suits_tma(call):
        attempts.insert(0, (True, False, "the portable kernels"))
    shape = (call.spec, call.q.dtype, call.v.dtype, problem.key_size, problem.value_size, schedule_tile)
    return any(
        _succeeds((shape, tma, cautious), instead, call.q, attempt, tma, cautious)
        for tma, cautious, instead in attempts
    )


def _succeeds(key: Hashable, instead: str, like: Tensor, action: Callable[..., None], *args: Any) -> bool:
    if key in _broken:
        return False
    try:
        with _launching_on(like):
            action(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _broken.add(key)
        warn_of_fallback(f"a kernel failed to build or launch; using {instead}", error)
        return False
    return True


def _launching_on(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if INTERPRETING:
        from .interpreter import running

        return running()
    return torch.cuda.device_of(tensor)


def _widened(captured: Captured) -> Captured:
    return Captured([t.float() if t.dtype == torch.bfloat16 else t for t in captured.tensors], captured.scalars)


def _run_widened(call: Call) -> bool:
    """The interpreter computes wrong numbers in bfloat16, so it is given float32."""
    out = torch.empty_like(call.out, dtype=torch.float32)
    wide = replace(
        call, q=call.q.float(), k=call.k.float(), v=call.v.float(), captured=_widened(call.captured), out=out
    )
    if ran := _run_kernels(wide):
        call.out.copy_(out)
    return ran


def run_schedule(
    table: Tensor, mask: Mask, lengths: tuple[int, int], tile: tuple[int, int], captured: Captured
) -> None:
    def attempt() -> None:
        from .schedule import fill

        fill(table, mask, lengths, tile, _widened(captured) if INTERPRETING else captured)

    if not (runs_kernels(table.device) and _succeeds((mask, tile), "no tile skipping", table, attempt)):
        table[..., :2] = table.shape[-1] - 2
        table[..., 2:] = torch.arange(table.shape[-1] - 2, device=table.device)
