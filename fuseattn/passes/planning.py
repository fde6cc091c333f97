"""Puts a matched attention to the cost model, at the example's sizes. The operator plans again at launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..cost.decisions import (
    FEW_QUERIES,
    pays_to_absorb,
    pays_to_average_values,
    pays_to_keep_residual,
    pays_to_read_in_place,
)
from ..cost.describe import describe
from ..cost.gpus import KIB, Gpu
from ..cost.problem import Problem
from ..cost.roofline import Estimate
from ..ir.analysis.affine import suits_sdpa_on_a_gpu
from ..ir.analysis.masks import find_mask
from ..ir.analysis.tiles import key_ranges
from ..ir.dtypes import DType
from ..ir.expr import walk
from ..ir.hidden_rows import may_hide_rows_by_padding, with_mean_of_values
from ..ir.policy import Policy
from ..options import Options
from .match.result import Attention
from .rewrite.splice import Choice
from .trace.refusal import Refusal
from .trace.sizes import Sizes

_DIVISIBLE_TILE = (128, 128)  # a schedule that any kernel can follow
# Below this a scan costs more than it can save. Half as many keys do, where a certain mask meets enough work.
_MIN_SCHEDULED_KEYS, _MUCH_WORK_SECONDS = 512, 40e-6


@dataclass(frozen=True)
class Hardware:
    """What the pass needs to know of the device that a site's tensors are on."""

    gpu_of: Callable[[torch.device], Gpu]
    runs_kernels: Callable[[torch.device], bool]
    fastest: Callable[[Problem, Gpu, str | None], Estimate | None]  # of the plans of a variant, or of any
    is_pretended: bool = False  # for a report, which plans as if the kernels ran on every device

    def plans_kernels(self, device: torch.device) -> bool:
        return self.is_pretended or self.runs_kernels(device)


def no_kernel_fits(variant: str | None, gpu: Gpu) -> Refusal:
    reason = (
        f"no {variant or 'attention'} kernel fits the {gpu.shared_bytes // KIB} KiB of shared memory of the {gpu.name}"
    )
    return Refusal(reason, "leave the variant option unset" if variant else None)


@dataclass(frozen=True)
class Planner:
    sizes: Sizes
    options: Options
    hardware: Hardware
    allows_tf32: bool  # a matmul does where torch's setting says so, but SDPA never does
    has_tangents: bool

    def plan(self, attention: Attention) -> tuple[Choice, Estimate, Problem]:
        _, estimate, problem = plain = self._plan(attention)
        spec = self._may_average_values(attention) and with_mean_of_values(attention.spec, len(attention.slots.tensors))
        if not (spec and pays_to_average_values(problem, estimate, self.hardware.gpu_of(attention.device))):
            return plain
        choice, estimate, problem = self._plan(replace(attention, spec=spec))
        estimate = replace(estimate, hbm_bytes=estimate.hbm_bytes + problem.value_bytes)
        return replace(choice, averages_values=True), estimate, problem

    def _may_average_values(self, attention: Attention) -> bool:
        """The mean has no derivatives here, and a copy from `fuse` may be asked for them at any call."""
        is_differentiated = attention.trains or self.has_tangents or not self.options.is_for_inductor
        is_plain = not (is_differentiated or self.options.batch_invariant or attention.sharding.mesh is not None)
        return is_plain and self.hardware.plans_kernels(attention.device) and may_hide_rows_by_padding(attention.spec)

    def _plan(self, attention: Attention) -> tuple[Choice, Estimate, Problem]:
        problem, gpu = self.problem_of(attention), self.hardware.gpu_of(attention.device)
        if (estimate := self._fastest(attention)) is None:
            raise no_kernel_fits(self.options.variant, gpu)
        has_kernels = self.hardware.plans_kernels(attention.device)
        invariant = self.options.batch_invariant
        varies = invariant or not isinstance(attention.axes.size("key"), int)
        mask = find_mask(attention.spec.score)
        promising = mask.keep is mask.full and estimate.seconds > _MUCH_WORK_SECONDS  # else it may be a mere bias
        may_be_long = varies or problem.keys * (1 + promising) >= _MIN_SCHEDULED_KEYS
        scans = may_be_long and has_kernels and not key_ranges(mask).tight
        # Only the launch knows the lengths of a dynamic graph, or whether a matrix is aligned for TMA.
        is_whole = attention.sharding.sequence is None  # else the kernels run on parts of it
        settled = estimate.sets_schedule_tile and not varies and not problem.staged_itemsize and is_whole
        tile = estimate.tile if settled else _DIVISIBLE_TILE
        # The latent kernel's TMA descriptors hold the length.
        may_step = varies and not (attention.trains or attention.spec.latent) and self.options.variant != "prefill"
        dynamic_kv_len = may_step and not (problem.is_wide and self.hardware.fastest(problem, gpu, "decode") is None)
        is_rounded = has_kernels and attention.trains and attention.spec.dtype.is_half and attention.spec.has_softmax
        policy = Policy(
            variant=self.options.variant,
            autotune=self.options.autotune,
            batch_invariant=invariant,
            dynamic_kv_len=dynamic_kv_len,
            fp8=problem.fp8,
            uncalibrated=not self.options.calibrate,
        )
        # torch's kernel, which keeps no residual, may win such a site.
        is_timed = self.options.calibrate and not (gpu.is_measured or torch.are_deterministic_algorithms_enabled())
        is_contested = is_timed and suits_sdpa_on_a_gpu(attention.spec, policy)
        may_keep_residual = is_rounded and is_whole and not is_contested
        choice = Choice(
            policy,
            tile if scans else None,
            float(self.options.link_bandwidth),
            tf32=self.allows_tf32 and torch.float32 in attention.dtypes,
            residual=may_keep_residual and pays_to_keep_residual(problem, estimate.seconds, gpu),
            readout_tile=_DIVISIBLE_TILE if may_be_long and has_kernels and problem.queries > FEW_QUERIES else None,
        )
        return choice, estimate, problem

    def pays(self, wider: Attention, plain: Attention, stored_bytes: int) -> bool:
        if self.options.batch_invariant:  # the answer would depend on the batch, and it changes the rounding
            return False
        absorbed, apart = self._fastest(wider), self._fastest(plain)
        if absorbed is None or apart is None:
            return False
        return pays_to_absorb(self.problem_of(wider), absorbed, apart, stored_bytes, self.hardware.gpu_of(plain.device))

    def reads_in_place(self, wider: Attention, plain: Attention) -> bool:
        """`wider` reads a cache, of which `plain` is given copies."""
        in_place, gathered = self._fastest(wider), self._fastest(plain)
        if self.options.batch_invariant or in_place is None or gathered is None:
            return True
        return pays_to_read_in_place(self.problem_of(plain), in_place, gathered, self.hardware.gpu_of(plain.device))

    def variant_of(self, attention: Attention) -> str | None:
        """None where no kernel can compute the operands. Before sm_89, Triton has no conversion from e4m3."""
        gpu = self.hardware.gpu_of(attention.device)
        if gpu.capability < (8, 9) and any(expr.dtype is DType.FLOAT8_E4M3 for expr in walk(*attention.spec.roots)):
            return None
        return estimate.variant if (estimate := self._fastest(attention)) else None

    def _fastest(self, attention: Attention) -> Estimate | None:
        return self.hardware.fastest(
            self.problem_of(attention), self.hardware.gpu_of(attention.device), self.options.variant
        )

    def problem_of(self, attention: Attention) -> Problem:
        batch, heads, group, queries, keys, key_size, value_size = (
            self.sizes.example(attention.axes.size(name))
            for name in ("batch", "head", "group", "query", "key", "summed", "feature")
        )
        fp8 = self.options.fp8_prefill and not attention.trains
        problem = describe(
            attention.spec,
            Policy(batch_invariant=self.options.batch_invariant, fp8=fp8),
            (batch, heads, group, queries, key_size),
            (batch, heads, 1, keys, value_size),
            max(dtype.itemsize for dtype in attention.dtypes),
            [self.sizes.example(scalar) for scalar in attention.slots.scalars],
        )
        is_tf32 = self.allows_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return replace(problem, tf32=True) if is_tf32 and problem.itemsize == 4 else problem
