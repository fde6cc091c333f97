"""The figures and formulas of a fused site, which a real compile does not work out."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..errors import warn_of_fallback
from ..ir.analysis.masks import find_mask, without_mask
from ..ir.expr import TRUE, find
from ..ir.policy import VARIANTS
from ..passes.findings import Fusion
from ..runtime import dispatch
from .findings import Finding
from .formulas import formula
from .planned import Planned, planned, with_winners
from .sites import Site
from .tile_map import Tiling, skipped_share
from .training import with_backward


def detailed(finding: Finding) -> Finding:
    """A fault here must not cost `fuse` its graph."""
    if (fusion := finding.fusion) is None:
        return finding
    try:
        runs = planned(fusion)
        estimate = runs.plan.family.estimate(runs.plan.config, fusion.problem, fusion.gpu)  # at the example's length
        fusion = replace(fusion, estimate=replace(estimate, summary=f"{runs.plan.family.name}, {estimate.summary}"))
        finding = Finding(with_winners(_with_details(finding.site, fusion, runs), fusion), fusion)
        return replace(finding, site=with_backward(finding.site, fusion)) if fusion.attention.trains else finding
    except Exception as error:
        warn_of_fallback("a fused site is reported without its details", error)
        return finding


def _with_details(site: Site, fusion: Fusion, runs: Planned) -> Site:
    problem, score = fusion.problem, fusion.attention.spec.score
    mask = find_mask(score)
    tiling = tiling_of(fusion)
    skipped = skipped_share(tiling)
    flops = 2 * score_count(fusion) * (problem.summed_size + problem.value_size)
    flops_after = round(flops * (1 - skipped))
    eager_skips = any(kernel.named.get("is_causal") for kernel in fusion.traffic.kernels(fusion.match.region))
    seconds = fusion.estimate.seconds
    if problem.masked_by_data or tiling.scheduled:  # the choice rests on a guess at the density that is now known
        known = replace(problem, masked_by_data=False, density=1 - skipped)
        seconds = runs.plan.family.estimate(runs.plan.config, known, fusion.gpu).seconds
    limit = _limit(fusion, flops_after, site.hbm_bytes_after, seconds)
    biases = {fusion.attention.slots.tensors[load.slot] for load in find(score, lambda expr: expr.op == "load")}
    in_both = sum(fusion.traffic.stored_bytes(bias) for bias in biases if not bias.memory.external)
    reason = f"{_against_the_other_variant(fusion, runs)}; {limit}"
    if runs.tpu_program and runs.tpu_program.declined:
        reason = f"evaluated in blocks, and slower than predicted, since {runs.tpu_program.declined}"
    return replace(
        site,
        variant=fusion.estimate.variant,
        query_shape=(problem.heads * problem.group, problem.queries, problem.summed_size),
        key_shape=(problem.heads, problem.keys, problem.summed_size),
        value_shape=(problem.heads, problem.keys, problem.value_size),
        dtype=str(max(fusion.attention.dtypes, key=lambda dtype: dtype.itemsize)).removeprefix("torch."),
        mask=None if mask.keep is TRUE else formula(mask.keep),
        # A tensor that is added may be a mask or a bias, so it shows as both.
        score=formula(without_mask(score) if mask.full is mask.keep else score),
        variant_reason=reason,
        masked_by_data=problem.masked_by_data,
        tiles_skipped=skipped,
        flops_before=flops_after if eager_skips else flops,
        flops_after=flops_after,
        peak_bytes_before=in_both + fusion.traffic.eager_peak(fusion.match.region | fusion.match.bypassed),
        peak_bytes_after=in_both + _allocated(fusion, runs),
        predicted_seconds=seconds,
        dropout=_dropout(fusion),
    )


def _dropout(fusion: Fusion) -> float | None:
    if (dropout_mask := fusion.attention.spec.dropout_mask) is None:
        return None
    tables = {fusion.attention.slots.tensors[load.slot] for load in find(dropout_mask, lambda expr: expr.op == "load")}
    rates = [float(value.named["p"]) for value in fusion.match.region if not tables.isdisjoint(value.draws)]
    return functools.reduce(lambda first, then: first + (1 - first) * then, rates) if rates else None


def score_count(fusion: Fusion) -> int:
    problem = fusion.problem
    return problem.heads * problem.group * problem.queries * problem.keys


def roofline_seconds(fusion: Fusion, flops: float, hbm_bytes: float) -> float:
    return max(flops / fusion.estimate.peak_flops, hbm_bytes / fusion.gpu.bandwidth)


def tiling_of(fusion: Fusion) -> Tiling:
    attention, example = fusion.attention, fusion.traffic.sizes.example
    batch, head, group, queries, keys = (
        example(attention.axes.size(name)) for name in ("batch", "head", "group", "query", "key")
    )
    schedule = fusion.choice.schedule_tile
    return Tiling(
        find_mask(fusion.choice.spec_of(attention).score),
        (batch, head, group, queries, keys),
        schedule or fusion.estimate.tile,
        tuple(map(example, attention.slots.scalars)),
        scheduled=schedule is not None,
    )


def _limit(fusion: Fusion, flops: int, hbm_bytes: int, seconds: float) -> str:
    in_fp8 = fusion.estimate.peak_flops > fusion.gpu.half_flops
    limit = "arithmetic" if flops / fusion.estimate.peak_flops > hbm_bytes / fusion.gpu.bandwidth else "memory"
    return f"{roofline_seconds(fusion, flops, hbm_bytes) / seconds:.0%} of the {limit} roof" + ", in FP8" * in_fp8


def _against_the_other_variant(fusion: Fusion, runs: Planned) -> str:
    if fusion.choice.policy.variant:
        return "the variant option asks for it"
    other = next(variant for variant in VARIANTS if variant != fusion.estimate.variant)
    if not (plans := dispatch.current().ranked(fusion.problem, fusion.gpu, other)):
        return f"no {other} kernel fits"
    if (ratio := plans[0].estimate.seconds / fusion.estimate.seconds) < 1:
        return "one launch serves a growing cache" if runs.call.dynamic_kv_len else f"too many queries for {other}"
    return f"{other} would take {ratio:.1f}x as long" if ratio >= 1.05 else f"{other} would be no faster"


def _allocated(fusion: Fusion, runs: Planned) -> int:
    """The results, converted operands, the schedule and the plan's workspace."""
    attention, problem = fusion.attention, fusion.problem
    rows = problem.heads * problem.group * problem.queries
    total = fusion.traffic.stored_bytes(fusion.match.result.value) + 4 * rows * len(attention.spec.row_outputs)
    total += fusion.traffic.readout_bytes(attention)
    for which, operand in enumerate(attention.operands):
        if operand.view.value.dtype != attention.dtypes[which] and not attention.spec.operands[which]:
            total += fusion.traffic.operand_elements(attention, which) * attention.dtypes[which].itemsize
    schedule = runs.call.schedule.table.nbytes if runs.call.schedule else 0
    return total + schedule + runs.launch_plan.workspace_bytes
