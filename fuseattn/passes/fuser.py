"""Takes one candidate through the stages: match, absorb, plan and splice."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..cost.problem import Problem
from ..cost.roofline import Estimate
from ..ir.spec import NARROW_HEAD_SIZE
from ..options import Options
from ..torch_private.shard_guards import follow_global_sizes
from ..torch_private.tensors import sdpa_has_a_ring
from .absorb.caches import with_cache_loads
from .absorb.epilogue import with_epilogue
from .absorb.prologue import with_prologues
from .absorb.relative_shift import with_shifted_products
from .listing.lookalikes import is_feed_forward
from .listing.outline import Outline
from .match.contractions import Candidate
from .match.legality import passes_tangents
from .match.matcher import match
from .match.parts import check_whole, may_be_joined
from .match.result import Match, NoMatch
from .planning import Hardware, Planner
from .profit import Profit
from .rewrite.splice import Choice, Site, Splicer
from .trace import locate
from .trace.refusal import Refusal, other_columns
from .trace.sizes import Sizes
from .trace.values import Trace, Value
from .traffic.traffic import Traffic

_SMALL_MATRIX_BYTES = 2**25  # on a CPU, blocks of queries are faster from here on


class Fused(NamedTuple):
    match: Match
    plans: list[tuple[Choice, Estimate, Problem]]  # for each of its attentions
    is_left_to_torch: bool  # see `Fusion`


class Fuser:
    def __init__(
        self,
        trace: Trace,
        sizes: Sizes,
        splicer: Splicer,
        traffic: Traffic,
        outline: Outline,
        options: Options,
        hardware: Hardware,
        candidates: Sequence[Candidate],
    ) -> None:
        self._trace, self._sizes, self._splicer, self._traffic = trace, sizes, splicer, traffic
        self._outline, self._options, self._hardware = outline, options, hardware
        self._profit = Profit(traffic, candidates)
        # By each second matmul:
        self._next_step = {one.second.result: then.second.result.step for one, then in itertools.pairwise(candidates)}
        self._siblings: dict[Value, list[Candidate]] = {}  # the others that read its softmax, if all can be fused
        self._parts: dict[Value, list[Candidate]] = {}  # all that read its softmax, if each takes other keys
        self._no_gain: dict[Value, Refusal] = {}
        groups: dict[tuple[Value, ...], list[Candidate]] = {}
        for candidate in candidates:
            groups.setdefault(tuple(candidate.normalisers), []).append(candidate)
        self._shares_weights = {one.second.result for group in groups.values() if len(group) > 1 for one in group}
        for group in (group for group in groups.values() if len(group) > 1):
            with contextlib.suppress(Exception):  # each site meets the same refusal or fault again, and reports it
                self._join(group)
            if may_be_joined(group[0].normalisers) and group[0].second.result not in self._siblings:
                with contextlib.suppress(Refusal):
                    self._as_parts(group)
                    self._parts |= {candidate.second.result: group for candidate in group}

    def _join(self, group: list[Candidate]) -> None:
        """If one reader is left to Inductor, the weights are in memory anyway, and fusing another gains nothing."""
        others = {one.second.result: [other for other in group if other is not one] for one in group}
        found = [match(one, self._sizes, others[one.second.result]) for one in group]
        if len(matches := [one for one in found if isinstance(one, Match)]) < len(group):
            return
        for candidate, matched in zip(group, matches, strict=True):
            try:
                self._profit.check_traffic(matched, self._planner(candidate))
            except Refusal as refusal:
                self._no_gain[candidate.second.result] = refusal
        if self._no_gain.keys().isdisjoint(others):
            self._siblings |= others

    def _as_parts(self, group: list[Candidate]) -> list[Match]:
        found = [match(replace(one, is_part=True), self._sizes, [x for x in group if x is not one]) for one in group]
        matches = [one for one in found if isinstance(one, Match)]
        if len(matches) < len(group) or len({one.trains for one in matches}) > 1:
            raise other_columns(group[0].normalisers[0])
        check_whole([attention.part for one in matches for attention in one.attentions if attention.part], self._sizes)
        return matches

    def fused(self, candidate: Candidate) -> list[Fused] | NoMatch:
        """The parts of one softmax are all fused with the last of them."""
        if not (group := self._parts.get(candidate.second.result)):
            return alone if isinstance(alone := self._fused_alone(candidate), NoMatch) else [alone]
        if candidate is not group[-1]:
            return []
        planner, matches = self._planner(candidate), self._as_parts(group)
        for found in matches:
            self._profit.check_traffic(found, planner)
        parts = [Fused(found, [*map(planner.plan, found.attentions)], is_left_to_torch=False) for found in matches]
        self._splicer.splice(*map(self._site_of, parts))
        return parts

    def _fused_alone(self, candidate: Candidate) -> Fused | NoMatch:
        """With a mask from another graph followed to its sources, or failing that loaded as it arrives."""
        if refusal := self._no_gain.get(candidate.second.result):
            raise refusal
        if candidate.second.result in self._shares_weights:  # another matmul has them in memory, or is fused as well
            candidate = replace(candidate, may_read_out=False)
        if self._trace.subgraphs:
            with contextlib.suppress(Refusal):
                return self._fused(replace(candidate, crosses_subgraphs=True))
        return self._fused(candidate)

    def _fused(self, candidate: Candidate) -> Fused | NoMatch:
        """With its prologue and epilogue if the graph allows that, and else without."""
        planner, siblings = self._planner(candidate), self._siblings.get(candidate.second.result, [])
        if isinstance(plain := match(candidate, self._sizes, siblings), NoMatch):
            return plain
        if not candidate.has_softmax and any(is_feed_forward(self._outline, one) for one in plain.attentions):
            return NoMatch.NOT_ATTENTION
        first = plain.attentions[0]
        if first.sharding.sequence and _is_torchs(candidate) and sdpa_has_a_ring(first.operands[1].view.value.fake):
            # Its shards may hold the tokens in another order, which only that ring knows.
            raise Refusal("torch's context parallelism runs it")
        if first.sharding.sequence:
            follow_global_sizes()
        self._profit.check_traffic(plain, planner)
        # Without our kernels, torch runs its own attention best, and Inductor the elementwise work.
        has_no_kernels = self._options.is_for_inductor and not self._hardware.runs_kernels(plain.attentions[0].device)
        defers = has_no_kernels and not self._hardware.is_pretended
        is_left_to_torch = has_no_kernels and not first.sharding.sequence and self._suits_torch(candidate)

        is_alone = candidate.second.result not in self._shares_weights
        is_timed = is_alone and not (_is_torchs(candidate) or candidate.second.result.step.has_tangents)

        def splice(found: Match) -> Fused:
            fused = Fused(found, [*map(planner.plan, found.attentions)], is_left_to_torch)
            if is_timed:
                choice, _, _ = fused.plans[0]
                self._profit.check_time(found, choice.policy, planner)
            if not (defers and is_left_to_torch):
                self._splicer.splice(self._site_of(fused))
            return fused

        # Derivatives read the operands and the result as the matmuls see them, as do readouts and sharding.
        is_differentiated = plain.trains or candidate.second.result.step.has_tangents
        if not (defers or is_differentiated or first.readouts or first.sharding.mesh is not None):
            before = self._next_step.get(candidate.second.result)
            widest = with_epilogue(plain, candidate, self._sizes, siblings, before, planner.pays)
            widest = with_prologues(self._with_cache_loads(plain, widest, planner), self._sizes, planner.pays)
            if self._options.is_for_inductor and self._hardware.plans_kernels(first.device):  # it has no derivatives
                widest = with_shifted_products(widest, self._sizes)
            if widest is not plain:
                with contextlib.suppress(Refusal):
                    return splice(widest)
        return splice(plain)

    def _site_of(self, fused: Fused) -> Site:
        """A copy from `fuse` may be given dual tensors at any call."""
        may_be_dual = fused.match.result.value.step.has_tangents or not self._options.is_for_inductor
        is_narrow = all(max(x.summed_size, x.value_size) <= NARROW_HEAD_SIZE for _, _, x in fused.plans)
        passes = may_be_dual and is_narrow and passes_tangents(fused.match, self._trace)
        return Site(fused.match, [replace(choice, passes_tangents=passes) for choice, _, _ in fused.plans])

    def _suits_torch(self, candidate: Candidate) -> bool:
        """Where torch has no fused kernel for a call, as with dropout on a CPU, it builds the matrix of scores."""
        matrices = self._traffic.own_kernels(candidate.normalisers)
        is_small = all(self._traffic.stored_bytes(matrix) <= _SMALL_MATRIX_BYTES for matrix in matrices)
        return (_is_torchs(candidate) or not candidate.has_softmax) and is_small and not self._options.batch_invariant

    def _planner(self, candidate: Candidate) -> Planner:
        allows_tf32, has_tangents = not _is_torchs(candidate), candidate.second.result.step.has_tangents
        return Planner(self._sizes, self._options, self._hardware, allows_tf32, has_tangents)

    def _with_cache_loads(self, plain: Match, longer: Match, planner: Planner) -> Match:
        """A cache that is written to before the epilogue ends can be read in place only without that epilogue."""
        passed = self._trace.values[plain.result.value.position : longer.result.value.position]
        choices = [longer, plain] if any(value.memory.external and value.step.writes for value in passed) else [longer]
        in_place = max(
            (with_cache_loads(found, planner.variant_of) for found in choices),
            key=lambda found: sum(map(bool, found.attentions[0].spec.operands)),
        )
        pays = in_place is longer or planner.reads_in_place(in_place.attentions[0], longer.attentions[0])
        return in_place if pays else longer


def _is_torchs(candidate: Candidate) -> bool:
    return locate.is_torch_attention(candidate.normalisers[0].step.node)
