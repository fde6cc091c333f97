"""The whole pass: probe, match, plan and splice."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from ..cost.problem import Problem
from ..cost.roofline import Estimate
from ..errors import warn_of_fallback
from ..options import Options
from ..report.sites import Site
from . import locate, traffic
from . import torch_private as private
from .absorb import with_epilogue, with_prologues
from .contractions import Candidate, between, candidates, first_matmuls
from .match import Match, match
from .planning import Hardware, Planner
from .probe import probe
from .refusal import NotAttention, Refusal
from .sizes import Sizes
from .splice import Choice, Splicer
from .trace import Step, Value

_MAY_NORMALISE = re.compile(r"softmax|softmin|\bexp_?\b|attention|encoder_layer", re.IGNORECASE)


def may_hold_attention(module: fx.GraphModule) -> bool:
    """A quick look at the names of the operators, to spare most other graphs the probe."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))
    return any(node.op == "call_module" or _MAY_NORMALISE.search(str(node.target)) for node in calls)


def rewrite(module: fx.GraphModule, inputs: Sequence[Any], options: Options, hardware: Hardware) -> list[Site]:
    """Fuses in place. A fault leaves a site, or the whole graph, as it was."""
    if not may_hold_attention(module):
        return []
    try:
        trace = probe(module, inputs)
        run = _Rewrite(Sizes(trace.shape_env), Splicer(trace, Sizes(trace.shape_env)), options, hardware, set())
        found = list(candidates(trace, run.sizes))
    except Exception as error:
        return [_fault(error, next(n for n in reversed(module.graph.nodes) if n.op != "output"))]
    run.next_step = {one.second.result: other.second.result.step for one, other in itertools.pairwise(found)}
    siblings = _siblings(found, run.sizes)
    sites = [site for candidate in found for site in run.sites_of(candidate, siblings.get(candidate.second.result, []))]
    if any(site.fused for site in sites):
        run.splicer.erase_dead_code()
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                part.recompile()
    return sites


def _siblings(found: list[Candidate], sizes: Sizes) -> dict[Value, list[Candidate]]:
    """By each second matmul, the others that read the same softmax, if every one of them matches."""
    groups: dict[tuple[Value, ...], list[Candidate]] = {}
    for candidate in found:
        groups.setdefault(tuple(candidate.normalisers), []).append(candidate)
    siblings: dict[Value, list[Candidate]] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        others = {one.second.result: [other for other in group if other is not one] for one in group}
        with contextlib.suppress(Exception):  # each site meets the same refusal or fault again, and reports it
            for candidate in group:
                match(candidate, sizes, others[candidate.second.result])
            siblings |= others
    return siblings


def _fault(error: Exception, node: fx.Node) -> Site:
    if private.is_compiler_signal(error):
        raise error
    warn_of_fallback("the analysis failed, so attention is left unfused", error)
    reason = f"the analysis failed with {type(error).__name__}"
    return Site(False, None, reason, None, locate.module_path(node), locate.source_line(node), 0, 0)


@dataclass
class _Rewrite:
    sizes: Sizes
    splicer: Splicer
    options: Options
    hardware: Hardware
    counted: set[Value]  # a mask that layers share is built once
    next_step: dict[Value, Step] = field(default_factory=dict)  # from each second matmul to that of the next attention

    def sites_of(self, candidate: Candidate, siblings: list[Candidate]) -> list[Site]:
        try:
            try:
                return self._fused(candidate, siblings)
            except Refusal as refusal:
                return self._declined(candidate, refusal)
        except NotAttention:
            return []
        except Exception as error:
            return [_fault(error, candidate.normalisers[0].step.node)]

    def _fused(self, candidate: Candidate, siblings: list[Candidate]) -> list[Site]:
        nodes = [normaliser.step.node for normaliser in candidate.normalisers]
        if not self.options.take_over_sdpa and locate.is_torch_attention(nodes[0]):
            raise Refusal("it is torch's own attention, and take_over_sdpa is off", "turn that option on")
        if any(private.is_subclass(operand.fake) for operand in candidate.second.operands):
            raise Refusal("its tensors are of a subclass, such as DTensor", "run the attention on plain tensors")
        found, plans = self._spliced(candidate, siblings)
        before = traffic.eager_bytes((found.region | found.bypassed) - self.counted, self.sizes) // len(plans)
        self.counted |= found.region | found.bypassed
        return [
            Site(True, estimate.plan.variant, None, None, locate.module_path(node), locate.source_line(node), before,
                 estimate.hbm_bytes + traffic.captured_bytes(attention, self.sizes))
            for attention, (_, estimate, _), node in zip(found.attentions, plans, nodes * len(plans), strict=False)
        ]  # fmt: skip

    def _spliced(
        self, candidate: Candidate, siblings: list[Candidate]
    ) -> tuple[Match, list[tuple[Choice, Estimate, Problem]]]:
        """With its neighbours if the graph allows that, and else without."""
        planner = Planner(self.sizes, self.options, self.hardware)
        plain = match(candidate, self.sizes, siblings)
        widest = with_epilogue(
            plain, candidate, self.sizes, siblings, self.next_step.get(candidate.second.result), planner.pays
        )
        widest = with_prologues(widest, self.sizes, planner.pays)

        def splice(found: Match) -> tuple[Match, list[tuple[Choice, Estimate, Problem]]]:
            plans = [planner.plan(attention) for attention in found.attentions]
            self.splicer.splice(found, [choice for choice, _, _ in plans])
            return found, plans

        if widest is not plain:
            with contextlib.suppress(Refusal):
                return splice(widest)
        return splice(plain)

    def _declined(self, candidate: Candidate, refusal: Refusal) -> list[Site]:
        if refusal.warn:
            warn_of_fallback(f"an attention is left unfused because {refusal.reason}")
        try:
            products = first_matmuls(candidate, self.sizes)[0][: len(candidate.normalisers)]
            region = between(products or candidate.normalisers, candidate.weights) | {candidate.second.result}
            before = traffic.eager_bytes(region, self.sizes) // len(candidate.normalisers)
        except Refusal:  # the sizes depend on the data
            before = 0
        culprit = refusal.culprit and locate.source_line(refusal.culprit.step.node)
        site = Site(False, None, refusal.reason, refusal.hint, "", None, before, before)
        nodes = [normaliser.step.node for normaliser in candidate.normalisers]
        return [replace(site, module=locate.module_path(n), source=culprit or locate.source_line(n)) for n in nodes]
