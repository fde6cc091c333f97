"""The figures of a fused site that trains."""

from __future__ import annotations

from dataclasses import replace

from ..ir.derivatives import learned_loads
from ..ir.dtypes import TORCH_DTYPES
from ..ir.residual import residual_words
from ..ir.training import core, output_factor
from ..passes.findings import Fusion
from ..passes.trace.values import Value
from ..passes.traffic.eager_backward import eager_backward
from ..passes.traffic.traffic import STATISTICS_BYTES
from .planned import backward_estimate
from .sites import Site


def with_backward(site: Site, fusion: Fusion) -> Site:
    """Takes a graph's sites in order, once each, as what they share counts for the first."""
    assert site.peak_bytes_before is not None and site.peak_bytes_after is not None
    traffic, match = fusion.traffic, fusion.match
    eager, sites = eager_backward(match, traffic), len(match.attentions)
    saved = sum(traffic.saved_by_eager.keep(value, traffic.stored_bytes(value)) for value in eager.saved)
    values = match.region | match.bypassed
    held = traffic.eager_peak(values, {value.memory for value in eager.saved}) - traffic.eager_peak(values)
    extra = _result_bytes(fusion) * _copies_result(fusion) + _residual_bytes(fusion)
    return replace(
        site,
        hbm_bytes_after=site.hbm_bytes_after + extra,
        peak_bytes_before=site.peak_bytes_before + held + eager.other_saved_bytes,
        peak_bytes_after=site.peak_bytes_after + STATISTICS_BYTES * _rows(fusion) + extra,
        backward_hbm_bytes_before=eager.hbm_bytes // sites,
        backward_hbm_bytes_after=_backward_bytes(fusion),
        saved_bytes_before=saved + eager.other_saved_bytes // sites,
        saved_bytes_after=_saved_bytes(fusion),
    )


def learned_tensors(fusion: Fusion) -> list[Value]:
    """One for each load of the score that has a kernel for its gradient."""
    attention = fusion.attention
    loaded = (attention.slots.tensors[load.slot] for load in learned_loads(attention.spec.score))
    return [value for value in loaded if value.fake.requires_grad]


def _rows(fusion: Fusion) -> int:
    return fusion.problem.heads * fusion.problem.group * fusion.problem.queries


def _result_bytes(fusion: Fusion) -> int:
    return _rows(fusion) * fusion.problem.value_size * TORCH_DTYPES[fusion.attention.spec.dtype].itemsize


def _residual_bytes(fusion: Fusion) -> int:
    spec = core(fusion.choice.spec_of(fusion.attention))
    return _rows(fusion) * 4 * residual_words(spec, fusion.problem.value_size)


def _copies_result(fusion: Fusion) -> bool:
    return output_factor(fusion.attention.spec) is None and any(node.kwargs.get("exposed") for node in fusion.emitted)


def _saved_bytes(fusion: Fusion) -> int:
    attention, traffic = fusion.attention, fusion.traffic
    total = _result_bytes(fusion) + _residual_bytes(fusion) + STATISTICS_BYTES * _rows(fusion)
    for which, (operand, dtype) in enumerate(zip(attention.operands, attention.dtypes, strict=True)):
        value, count = operand.view.value, traffic.operand_elements(attention, which) * dtype.itemsize
        starts = tuple(axis.start for axis in operand.view.axes)
        total += traffic.saved_by_kernels.keep(value, count, starts) if value.dtype == dtype else count
    return total + sum(traffic.saved_by_kernels.keep(x, traffic.stored_bytes(x)) for x in attention.slots.tensors)


def _backward_bytes(fusion: Fusion) -> int:
    problem, traffic = fusion.problem, fusion.traffic
    estimate = backward_estimate(fusion)
    loads = traffic.loaded_bytes(fusion.attention)
    read_again = problem.query_bytes + problem.key_bytes + STATISTICS_BYTES * _rows(fusion) + loads
    learned = sum(read_again + traffic.stored_bytes(value) for value in learned_tensors(fusion))
    return estimate.hbm_bytes + _residual_bytes(fusion) + loads * estimate.score_passes + learned
