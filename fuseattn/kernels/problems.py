"""A call as the cost model sees it."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..cost.describe import describe
from ..cost.problem import Problem
from .backward.call import Backward
from .backward.row_layout import row_words
from .call import Call
from .common.layouts import can_stage, readable_by_tma, suits_tma
from .devices import INTERPRETING


def problem_of(call: Call | Backward) -> Problem:
    return _forward(call) if isinstance(call, Call) else _backward(call)


def _forward(call: Call) -> Problem:
    itemsize = max(call.q.element_size(), call.v.element_size())
    problem = describe(call.spec, call.policy, call.q.shape, call.v.shape, itemsize, call.captured.scalars)
    if call.dynamic_kv_len:  # the plan must not depend on which length of its range came first
        problem = replace(problem, keys=call.planned_keys, density=1.0)
    return replace(
        problem,
        tma=suits_tma(call),
        tf32=itemsize == 4 and call.precision == "tf32",
        is_interpreted=INTERPRETING,
        staged_itemsize=problem.staged_itemsize if can_stage(call) else 0,
        schedule_tile=(call.schedule.rows, call.schedule.keys) if call.schedule else None,
    )


def _backward(call: Backward) -> Problem:
    """No family cares how the forward result is stored. With no dK, the portable kernels have less to do."""
    forward = call.forward
    problem = _forward(replace(forward, out=call.d_out if call.d_k is None else call.d_k))
    tma = problem.tma and call.d_k is not None and forward.v.shape[4] % 8 == 0
    return replace(
        problem,
        tma=tma and (readable_by_tma(call.d_out) or forward.k.shape[3] > 128),
        row_words=row_words(forward.spec),
        batch_invariant=False,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
