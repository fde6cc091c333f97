"""What a fused site will run. The dispatcher is asked, about a call whose tensors are on the meta device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..cost.roofline import Estimate
from ..ir.analysis.masks import find_mask
from ..ir.evaluate import Captured
from ..ir.text import spec_text
from ..ir.training import core
from ..kernels.backward.call import Backward
from ..kernels.call import Call, Schedule
from ..kernels.common.layouts import sizes_read
from ..kernels.common.schedule_plan import table_shape
from ..kernels.family import Plan
from ..kernels.launch_plan import LaunchPlan
from ..kernels.pallas.plan import Program
from ..ops.attention import empty_results
from ..ops.core import empty_gradient
from ..passes.findings import Fusion
from ..runtime import dispatch
from ..torch_private.operators import outside_modes
from .sites import Site


@dataclass(frozen=True)
class Planned:
    call: Call
    plan: Plan
    launch_plan: LaunchPlan

    @property
    def tpu_program(self) -> Program | None:
        return next(iter(self.launch_plan.bindings(Program)), None)


def planned(fusion: Fusion) -> Planned:
    with outside_modes():
        call = _call(fusion)
        plan = dispatch.current().plan_of(call, fusion.gpu)
        return Planned(call, plan, plan.launch_plan(call, fusion.gpu))


def backward_estimate(fusion: Fusion) -> Estimate:
    with outside_modes():
        return dispatch.current().plan_of(_backward(fusion), fusion.gpu).estimate


def with_winners(site: Site, fusion: Fusion) -> Site:
    """As they stand now, which may be after the site's first call."""
    winner_of = functools.partial(dispatch.current().winner_of, gpu=fusion.gpu)
    with outside_modes():
        backward_winner = winner_of(_backward(fusion)) if fusion.attention.trains else None
        return replace(site, winner=winner_of(_call(fusion)), backward_winner=backward_winner)


def _backward(fusion: Fusion) -> Backward:
    """For the gradients of Q, K and V."""
    call = replace(_call(fusion), schedule=None)
    d_q, d_k, d_v = map(empty_gradient, (call.q, call.k, call.v))
    return Backward(call, call.out.to(call.v.dtype), None, d_q, d_k, d_v, {})


def _call(fusion: Fusion) -> Call:
    attention, choice, example = fusion.attention, fusion.choice, fusion.traffic.sizes.example
    spec = core(choice.spec_of(attention)) if attention.trains else choice.spec_of(attention)
    q, k, v = (_operand(fusion, which) for which in range(3))
    tensors = [
        _meta([*map(example, value.shape)], [*map(example, value.strides)], value.dtype)
        for value in attention.slots.tensors
    ]
    tensors += [q.new_empty((*q.shape[:2], v.shape[4]), dtype=torch.float32)] * choice.averages_values
    scalars = [*map(example, attention.slots.scalars)]
    schedule = None
    if tile := choice.schedule_tile:
        owners = sizes_read(q.shape, *find_mask(spec.score).roots)
        table = torch.empty(table_shape(owners, (q.shape[3], k.shape[3]), tile), dtype=torch.int32, device="meta")
        schedule = Schedule(table, *tile)
    out, row_out = empty_results(q, k, v, tensors, scalars, spec_text(spec))
    return Call(spec, choice.policy, q, k, v, Captured(tensors, scalars), out, row_out, schedule)


def _operand(fusion: Fusion, which: int) -> Tensor:
    """With the strides that `passes/rewrite` leaves it with: its own if they can be kept, and else a copy's."""
    attention, example = fusion.attention, fusion.traffic.sizes.example
    groups, view, dtype = attention.axes.of_operand(which), attention.operands[which].view, attention.dtypes[which]
    variables = [variable for group in groups for variable in group]
    shape = [fusion.traffic.sizes.count(variable.size for variable in group) for group in groups]
    if attention.spec.operands[which]:
        return _meta(shape, [0] * 5, dtype)
    if which == 0 and attention.rest_of_q:
        return torch.empty(shape, dtype=dtype, device="meta")
    strides = [example(view.strides.get(variable, 0)) for variable in variables]
    start = sum(
        example(axis.start) * example(stride) for axis, stride in zip(view.axes, view.value.strides, strict=True)
    )
    return (
        _meta([example(variable.size) for variable in variables], strides, view.value.dtype, start)
        .to(dtype)
        .reshape(shape)
    )


def _meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
    span = sum(max(0, size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + span + 1, dtype=dtype, device="meta").as_strided(shape, strides, offset)
