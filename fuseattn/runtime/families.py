"""The kernel families, and the ranking of their plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..cost.decisions import may_gain_from_decode, regardless_of_batch
from ..cost.gpus import Gpu, Tpu
from ..cost.problem import Problem
from ..ir.policy import VARIANTS
from ..kernels.blackwell.family import BLACKWELL
from ..kernels.family import Family, Plan
from ..kernels.hopper.backward.family import HOPPER_BACKWARD
from ..kernels.hopper.forward.family import HOPPER
from ..kernels.hopper.fp8.family import FP8
from ..kernels.hopper.latent.family import LATENT
from ..kernels.pallas.family import PALLAS, PALLAS_BACKWARD, PALLAS_DECODE
from ..kernels.portable.backward.family import PORTABLE_BACKWARD
from ..kernels.portable.decode.family import DECODE
from ..kernels.portable.prefill.family import PORTABLE
from ..kernels.portable.wide.family import WIDE, WIDE_BACKWARD

# Of plans with the same estimate, the earlier family's is taken.
FAMILIES: tuple[Family[Any], ...] = (
    HOPPER,
    FP8,
    BLACKWELL,
    PORTABLE,
    WIDE,
    DECODE,
    LATENT,
    HOPPER_BACKWARD,
    PORTABLE_BACKWARD,
    WIDE_BACKWARD,
)
TPU_FAMILIES: tuple[Family[Any], ...] = (PALLAS, PALLAS_DECODE, PALLAS_BACKWARD)

# From plans that fit a problem, fastest first, to those that may run it. If none, the cost model decides.
Selection = Callable[[Sequence[Plan]], Sequence[Plan]]


def of_families(names: Sequence[str]) -> Selection:
    known = dict.fromkeys(family.name for family in FAMILIES)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown kernel family {unknown[0]!r}; the families are {', '.join(known)}")
    return lambda plans: [plan for plan in plans if plan.family.name in names]


def ranked(problem: Problem, gpu: Gpu, variant: str | None = None, select: Selection | None = None) -> Sequence[Plan]:
    """The plans that are worth a thought, fastest first. With no variant, they are those of the forward pass."""
    if problem.batch_invariant:
        fixed = ranked(regardless_of_batch(problem), gpu, variant, select)[:1]
        return [replace(plan, estimate=plan.family.estimate(plan.config, problem, gpu)) for plan in fixed]
    allowed = (variant,) if variant else VARIANTS
    likely = _fitting(problem, gpu, allowed if variant or may_gain_from_decode(problem, gpu) else ("prefill",))
    likely = likely or _fitting(problem, gpu, allowed)  # only decode computes the operands of a wide head
    return (select and (select(likely) or select(_fitting(problem, gpu, allowed, may_stand_in=True)))) or likely


@functools.lru_cache(maxsize=1024)
def _fitting(problem: Problem, gpu: Gpu, variants: tuple[str, ...], may_stand_in: bool = False) -> tuple[Plan, ...]:
    plans = (
        Plan(family, config, family.estimate(config, problem, gpu))
        for family in (TPU_FAMILIES if isinstance(gpu, Tpu) else FAMILIES)
        if family.variant in variants and (may_stand_in or gpu.capability not in family.stand_ins)
        for config in family.candidates(problem, gpu)
    )
    return tuple(sorted(plans, key=lambda plan: (plan.family.is_last_resort, plan.estimate.seconds)))
