"""Declines a matched site that Inductor would run faster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..cost import gain
from ..cost.decisions import pays_to_fuse
from ..ir.policy import STEP_QUERIES, Policy
from .match.contractions import Candidate
from .match.result import Match
from .planning import Planner
from .trace.refusal import RUNS_AS_WRITTEN, NoGain
from .trace.sizes import product
from .traffic.traffic import Traffic


@dataclass(frozen=True)
class Profit:
    traffic: Traffic
    candidates: Sequence[Candidate]  # of the graph

    def check_traffic(self, found: Match, planner: Planner) -> None:
        if planner.options.strict:
            return
        traffic = self.traffic
        for attention in (one for one in found.attentions if not one.sharding.sequence):
            # Eager too reads an operand that arrives broadcast once for each head, though it is stored only once.
            operands = [operand.view.value for operand in attention.operands]
            repeats = sum(traffic.broadcast_bytes(x) - traffic.stored_bytes(x) for x in operands)
            eager_bytes = traffic.eager_bytes(found.region | found.bypassed) + repeats
            problem = planner.problem_of(attention)
            if not pays_to_fuse(problem, eager_bytes, planner.hardware.gpu_of(attention.device)):
                times = (problem.query_bytes + problem.key_bytes) / eager_bytes
                hint = f"its keys or values would be repeated for each query or head, so {RUNS_AS_WRITTEN}"
                raise NoGain(f"a kernel would move {times:.0f} times the bytes that eager does", hint)

    def check_time(self, found: Match, policy: Policy, planner: Planner) -> None:
        """For a site that Inductor would compile as it is written, with no other reader of its weights."""
        attention, options, hardware = found.attentions[0], planner.options, planner.hardware
        gpu, problem = hardware.gpu_of(attention.device), gain.with_likely_density(planner.problem_of(attention))
        is_asked_for = options.strict or options.variant or options.batch_invariant
        is_plain = len(found.attentions) == 1 and not attention.readouts and attention.sharding.mesh is None
        is_modelled = gpu.capability == (9, 0) and hardware.plans_kernels(attention.device)
        if is_asked_for or not (options.is_for_inductor and is_plain and is_modelled):
            return
        is_step = policy.dynamic_kv_len and problem.queries <= STEP_QUERIES
        if (forward := hardware.fastest(problem, gpu, "decode" if is_step else None)) is None:
            return
        backward = hardware.fastest(problem, gpu, "backward") if attention.trains else None
        fused = gain.fused_seconds(problem, forward, backward, gpu)
        unfused = gain.unfused_seconds(problem, attention.trains, self._further_bytes(found), gpu)
        scores = product(map(attention.axes.size, ("batch", "head", "group", "query", "key")))
        sites = sum(one.has_softmax == problem.has_softmax for one in self.candidates)
        most = gain.most_stored_scores(problem, attention.trains, sites)
        if gain.loses(fused, unfused, attention.trains) and planner.sizes.prefer_at_most(scores, most):
            reason = (
                f"the kernels would take about {fused / unfused:.1f} times as long as matmuls that store the scores"
            )
            raise NoGain(reason, f"{RUNS_AS_WRITTEN}; to save that memory, set the option strict")

    def _further_bytes(self, found: Match) -> int:
        """Of the operands that eager copies for its matmuls, and of all that the kernel would absorb."""
        kernels = self.traffic.own_kernels((found.bypassed - found.region) | found.absorbed)
        return sum(self.traffic.stored_bytes(x) for x in kernels if x.name == "clone" or x in found.absorbed)
