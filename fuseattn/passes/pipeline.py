"""The whole pass: trace, match, absorb, plan and rewrite."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from ..errors import logger, warn_of_fallback
from ..options import Options
from ..torch_private.dynamo import breaks_at_jagged_sdpa, is_compiler_signal
from ..torch_private.tensors import is_unknown_subclass
from .findings import Declined, Fusion, Location, Outcome, Savings
from .fuser import Fused, Fuser
from .listing import causes as listing
from .listing import jagged
from .listing.causes import Unfused
from .listing.lookalikes import is_lookalike
from .listing.outline import Outline
from .match import legality
from .match.contractions import Candidate, between, candidates, first_matmuls
from .match.result import NoMatch
from .planning import Hardware
from .rewrite.splice import Splicer
from .trace import locate, subgraphs
from .trace.jagged import as_varlen
from .trace.probe import probe
from .trace.refusal import RUNS_AS_WRITTEN, RUNS_IN_TORCH, NoGain, Refusal
from .trace.sizes import Sizes
from .trace.values import Step, Trace, Value
from .traffic.traffic import Traffic


def rewrite(module: fx.GraphModule, inputs: Sequence[Any], options: Options, hardware: Hardware) -> list[Outcome]:
    """Fuses in place. A fault leaves a site, or the whole graph, as it was."""
    outcomes = []
    if listing.may_hold_attention(module):
        with as_varlen(module):
            outcomes = _rewrite(module, inputs, options, hardware)
    try:
        if source := breaks_at_jagged_sdpa(module):
            outcomes.append(jagged_call("", source))
    except Exception as error:
        warn_of_fallback("the call after a graph break is not examined", error)
    return outcomes


def jagged_call(module: str, source: str | None) -> Declined:
    """For an SDPA call on nested tensors that lies in no graph."""
    refusal = jagged.refusal()
    return Declined(Location(module, source), refusal.reason, refusal.hint)


def _rewrite(module: fx.GraphModule, inputs: Sequence[Any], options: Options, hardware: Hardware) -> list[Outcome]:
    last = next(node for node in reversed(module.graph.nodes) if node.op != "output")
    try:
        subgraphs.unshare(module, set())
        trace = probe(module, inputs)
        sizes = Sizes(trace.shape_env)
        splicer, traffic, outline = Splicer(trace, sizes), Traffic(trace, sizes), Outline(trace, sizes)
        found = list(candidates(trace, sizes))
        fuser = Fuser(trace, sizes, splicer, traffic, outline, options, hardware, found)
        run = _Rewrite(trace, sizes, fuser, traffic, outline, options, hardware, set())
    except Exception as error:
        return [_fault(error, last)]
    ends: dict[Step, list[Outcome]] = {step: [] for step in trace.steps.values()}
    for one in found:
        ends[one.second.result.step] += run.outcomes_of(one)
    try:
        unmatched = listing.unmatched(trace, outline, run.settled, listing.may_continue(module))
        for unfused in (*unmatched, *listing.in_bodies(trace, inputs)):
            ends[unfused.end].append(run.listed(unfused))
    except Exception as error:
        ends[trace.steps[last]].append(_fault(error, last))
    outcomes = [_if_excluded(outcome, options) for outcome in itertools.chain.from_iterable(ends.values())]
    if any(isinstance(outcome, Fusion) for outcome in outcomes):
        splicer.erase_dead_code()
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                part.recompile()
    return outcomes


def _if_excluded(outcome: Outcome, options: Options) -> Outcome:
    """Whatever else speaks against a site, the user's word comes first."""
    if isinstance(outcome, Fusion) or (pattern := options.excluding(outcome.location.module)) is None:
        return outcome
    reason = f"the exclude option names it, by {pattern!r}"
    return replace(outcome, reason=reason, hint="remove that name to have it fused", is_excluded=True)


def _fault(error: Exception, node: fx.Node) -> Declined:
    if is_compiler_signal(error):
        raise error
    warn_of_fallback("the analysis failed, so attention is left unfused", error)
    reason = f"the analysis failed with {type(error).__name__}"
    hint = f"{RUNS_AS_WRITTEN}; please report this, with the traceback that the fuseattn logger gives at DEBUG"
    return Declined(_location(node), reason, hint)


def _location(node: fx.Node) -> Location:
    return Location(locate.module_path(node), locate.source_line(node))


@dataclass
class _Rewrite:
    trace: Trace
    sizes: Sizes
    fuser: Fuser
    traffic: Traffic
    outline: Outline
    options: Options
    hardware: Hardware
    counted: set[Value]  # whose traffic a site has counted: a mask that layers share counts once
    settled: set[Value] = field(default_factory=set)  # what the listing need not look at again

    def outcomes_of(self, candidate: Candidate) -> list[Outcome]:
        try:
            judged = self._fused_or_declined(candidate)
        except Exception as error:
            judged = [_fault(error, candidate.normalisers[0].step.node)]
        if judged is NoMatch.NO_FIRST_MATMUL or (isinstance(judged, NoMatch) and not candidate.has_softmax):
            return []
        outcomes = [] if isinstance(judged, NoMatch) else judged
        self.settled.update(candidate.normalisers, [candidate.second.result] if outcomes else [])
        return outcomes

    def listed(self, unfused: Unfused) -> Declined:
        """With the traffic of the softmax and the product, which is all that is known to belong to the site."""
        before = 0
        with contextlib.suppress(Refusal):  # the sizes depend on the data
            before = self.traffic.eager_bytes(unfused.operators)
        return _unfused(unfused.node, unfused.refusal, before)

    def _fused_or_declined(self, candidate: Candidate) -> list[Outcome] | NoMatch:
        try:
            return self._fused(candidate)
        except Refusal as refusal:
            if candidate.has_softmax or isinstance(refusal, NoGain):
                return self._declined(candidate, refusal)
            # Nothing shows that it is attention, so it is no site.
            source = locate.source_line(candidate.normalisers[0].step.node)
            logger.debug("the two matmuls around %s are not fused: %s", source, refusal.reason)
            return NoMatch.NOT_ATTENTION

    def _fused(self, candidate: Candidate) -> list[Outcome] | NoMatch:
        nodes = [normaliser.step.node for normaliser in candidate.normalisers]
        if self.options.excluding(locate.module_path(nodes[0])) is not None:
            raise Refusal("it is excluded")
        if not self.options.take_over_sdpa and locate.is_torch_attention(nodes[0]):
            raise Refusal("it is torch's own attention, and take_over_sdpa is off", "turn that option on")
        if any(is_unknown_subclass(operand.fake) for operand in candidate.second.operands):
            raise Refusal("its tensors are of a subclass", "run the attention on plain tensors or DTensors")
        legality.check_plain_step(candidate.second.result.step, self.trace)  # or tangents would pass for other uses
        if isinstance(spliced := self.fuser.fused(candidate), NoMatch):
            return spliced
        return [outcome for fused in spliced for outcome in self._fusions(fused, nodes, spliced[-1].match.result.value)]

    def _fusions(self, spliced: Fused, nodes: Sequence[fx.Node], last: Value) -> list[Outcome]:
        """`nodes` are those of its softmaxes, and the operators were put in after the `last` result."""
        found, plans = spliced.match, spliced.plans
        following = locate.nodes_after(last.step.node)
        emitted = tuple(itertools.takewhile(lambda node: node not in self.trace.steps, following))
        absorbed = self.traffic.own_kernels(found.absorbed)
        before, absorbed_bytes = (
            self.traffic.eager_bytes(set(values) - self.counted) // len(plans)
            for values in (found.region | found.bypassed, absorbed)
        )
        self.counted |= found.region | found.bypassed
        self.settled |= found.region
        outcomes: list[Outcome] = []
        for attention, (choice, estimate, problem), node in zip(found.attentions, plans, itertools.cycle(nodes)):
            after = estimate.hbm_bytes + self.traffic.captured_bytes(attention)
            savings = Savings(before, after, tuple(value.name for value in absorbed), absorbed_bytes)
            gpu = self.hardware.gpu_of(attention.device)
            outcomes.append(
                Fusion(
                    _location(node),
                    savings,
                    found,
                    attention,
                    gpu,
                    problem,
                    choice,
                    estimate,
                    self.traffic,
                    emitted,
                    spliced.is_left_to_torch,
                )
            )
        return outcomes

    def _declined(self, candidate: Candidate, refusal: Refusal) -> list[Outcome]:
        if not (isinstance(refusal, NoGain) or locate.is_torch_attention(candidate.normalisers[0].step.node)):
            if all(is_lookalike(self.outline, softmax) for softmax in candidate.normalisers):
                return []
            refusal = listing.structural_cause(self.outline, candidate.normalisers[0]) or refusal
        if refusal.warn:
            warn_of_fallback(f"an attention is left unfused because {refusal.reason}")
        try:
            products = first_matmuls(candidate, self.sizes)[: len(candidate.normalisers)]
            region = between(products or candidate.normalisers, candidate.weights) | {candidate.second.result}
            before = self.traffic.eager_bytes(region) // len(candidate.normalisers)
        except Refusal:  # the sizes depend on the data
            before = 0
        return [_unfused(softmax.step.node, refusal, before) for softmax in candidate.normalisers]


def _unfused(node: fx.Node, refusal: Refusal, traffic: int) -> Declined:
    runs = RUNS_IN_TORCH if locate.is_torch_attention(node) else RUNS_AS_WRITTEN
    hint = (refusal.hint or f"there is no kernel for this form, so {RUNS_AS_WRITTEN}").replace(RUNS_AS_WRITTEN, runs)
    source = (refusal.culprit and locate.source_line(refusal.culprit.step.node)) or locate.source_line(node)
    return Declined(Location(locate.module_path(node), source), refusal.reason, hint, traffic)
