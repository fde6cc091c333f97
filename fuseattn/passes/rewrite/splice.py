"""Puts the operator into the FX graph in place of a matched region."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from ...ir.analysis.masks import Mask, find_mask
from ...ir.build import rewrite
from ...ir.dtypes import TORCH_DTYPES
from ...ir.expr import Expr, load, scalar
from ...ir.hidden_rows import with_mean_of_values
from ...ir.policy import Policy
from ...ir.primitives import Scalar
from ...ir.spec import Spec
from ...ir.text import mask_text, parse_policy, parse_spec, spec_text
from ...torch_private.dynamo import guards_are_checked
from ..index.lowering import Slots
from ..match.legality import check_plain_step, no_tangents
from ..match.result import Attention, Match
from ..sharding.shards import Sharding
from ..trace import subgraphs
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes, product
from ..trace.values import Step, Trace, Value
from . import legality
from .aliasing import note_late_reads
from .emit import Emitter
from .guards import guard_site
from .local_tensors import unwrapped, wrapped
from .merge import shares
from .prune import needed_nodes, prune
from .range_checks import emit_check
from .readouts import emit_readouts
from .zero_gradients import with_zero_gradients

aten = torch.ops.aten
_SPEC = 5  # its place among the arguments of a site's operator


@dataclass(frozen=True)
class Choice:
    """How one attention is to be called."""

    policy: Policy
    schedule_tile: tuple[int, int] | None  # if its mask is worth a tile schedule
    link_bandwidth: float
    # The fields of the spec that are settled only once the site is planned:
    tf32: bool = False
    residual: bool = False
    passes_tangents: bool = False
    readout_tile: tuple[int, int] | None = None  # of the schedule of any second pass
    averages_values: bool = False  # whether the operator takes their mean too: see `ir/hidden_rows.py`

    def spec_of(self, attention: Attention) -> Spec:
        """The one that the operator is given."""
        averaged = with_mean_of_values(attention.spec, len(attention.slots.tensors)) if self.averages_values else None
        spec = averaged or attention.spec
        return replace(spec, tf32=self.tf32, residual=self.residual, passes_tangents=self.passes_tangents)


class Site(NamedTuple):
    match: Match
    choices: list[Choice]  # for each of its attentions


class Splicer:
    """Takes sites in the order in which they run, so that a later one can share what an earlier one emitted."""

    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        self._trace, self._sizes = trace, sizes
        self._shared: dict[Hashable, fx.Node] = {}
        self._order = {node: float(step.number) for node, step in trace.steps.items()}
        self._ends: set[Step] = set()
        self._moved: dict[fx.Node, fx.Node] = {}  # from a replaced node to the one that took its place
        graphs = {node.graph for node in trace.steps}
        self._dead_before = {graph: set(graph.nodes) - needed_nodes(graph, trace.steps, {}) for graph in graphs}

    def splice(self, *sites: Site) -> None:
        """One site, or the parts of one softmax. A `Refusal` or a fault leaves the graph as it was."""
        matches = [site.match for site in sites]
        end, trains = max((x.result.value.step for x in matches), key=lambda step: step.number), matches[0].trains
        attentions = [attention for match in matches for attention in match.attentions]
        replaced = [*(x.result.value for x in matches), *(x for one in attentions for x in one.further_results)]
        region, bypassed = ({x for match in matches for x in getattr(match, name)} for name in ("region", "bypassed"))
        stored = {readout.value.memory for one in attentions for readout in one.readouts}
        aliases = {x for x in region if x.is_view and x.memory in stored}  # of a matrix that a second pass writes
        stale = legality.dependents(self._trace, replaced, (region | bypassed) - aliases, end)
        legality.check_replaceable(
            stale, [x for attention in attentions for x in attention.inputs], region, end, trains
        )
        check_plain_step(end, self._trace)
        if stored:
            legality.check_read_late(stale, self._trace, end)
        if end in self._ends:
            raise Refusal(
                "it shares one operator of the graph with another attention", "write the two as separate calls"
            )
        emit = Emitter(self._trace, self._sizes, end, stale, self._moved, trains)
        shared = dict(self._shared)
        try:
            _emit_results(emit, sites, shared)
            moves = [
                (home, emit.value(value))
                for value in sorted(stale, key=lambda value: value.position)
                for home, _ in value.homes
                if home.graph is emit.graph and self._later_users(home, end)
            ]
            _settle_tangents(emit, sites)
            if not moves:
                raise Refusal(
                    "no node of the graph holds its result alone", "take the tensor out of the module's tuple"
                )
            for match in () if guards_are_checked() else matches:
                guard_site(emit, match)
        except BaseException:
            emit.undo()
            raise
        self._shared = shared
        self._ends.add(end)
        readers = (*region, *bypassed, *emit.replayed, *(x for site in sites for x in _shared_producers(*site)))
        note_late_reads(self._trace, readers, len(self._trace.steps) if trains else end.number)
        for old, new in moves:
            self._redirect(old, new, end)
        for value in stale:
            value.homes = [(emit.known[value], end.number)] if value in emit.known else []
        for value in set(emit.replayed).intersection(emit.known) - stale:
            if not value.dtype.is_floating_point and not value.memory.changes:  # such as a table that layers share
                value.homes.append((emit.known[value], end.number))
        for value in replaced:
            value.replaced = True
        for node in emit.added:
            self._order[node] = end.number

    def _later_users(self, node: fx.Node, end: Step) -> list[fx.Node]:
        return [user for user in node.users if self._order.get(user, end.number) > end.number]

    def _redirect(self, old: fx.Node, new: fx.Node, end: Step) -> None:
        # Without these, AOTAutograd's cache is bypassed.
        new.meta.update({key: old.meta[key] for key in ("example_value", "val") if key in old.meta})
        for user in self._later_users(old, end):
            user.replace_input_with(old, new)
        self._moved[old] = new

    def erase_dead_code(self) -> None:
        origins = {new: old for old, new in self._moved.items()}
        narrowed = True
        while narrowed:
            for graph, dead_before in self._dead_before.items():
                prune(graph, needed_nodes(graph, self._trace.steps, origins), dead_before)
            narrowed = any(list(map(subgraphs.drop_unread, self._trace.subgraphs.values())))


def _settle_tangents(emit: Emitter, sites: Sequence[Site]) -> None:
    """The detaches and copies that stand for eager's gradients would drop tangents that eager keeps."""
    drops = any(x.target in (aten.detach.default, torch.ops.fuseattn.copy.default) for x in emit.added)
    if not drops and all(choice.passes_tangents for site in sites for choice in site.choices):
        return
    if emit.end.has_tangents:
        raise no_tangents("it runs under forward-mode differentiation, in a form that has no kernel for that")
    operators = torch.ops.fuseattn.attention.default, torch.ops.fuseattn.trainable_attention.default
    for node in (x for x in emit.added if drops and x.target in operators):
        text = str(node.args[_SPEC])
        node.update_arg(_SPEC, spec_text(replace(parse_spec(text), passes_tangents=False), parse_policy(text)))


def _emit_results(emit: Emitter, sites: Sequence[Site], shared: dict[Hashable, fx.Node]) -> None:
    calls = [
        [_emit_call(emit, match, *pair, shared) for pair in zip(match.attentions, choices, strict=True)]
        for match, choices in sites
    ]
    outs = [[emit.item(call, 0) for call in some] for some in calls]
    if len(sites) > 1:
        parts = [site.match.attentions[0] for site in sites]
        for part, out, share in zip(parts, outs, shares(emit, parts, [emit.item(x, 1) for (x,) in calls]), strict=True):
            out[0] = emit.call(aten.to.dtype, emit.call(aten.mul.Tensor, out[0], share), TORCH_DTYPES[part.spec.dtype])
    for site, own_calls, own_outs in zip(sites, calls, outs, strict=True):
        _note_results(emit, site, own_calls, own_outs)


def _note_results(emit: Emitter, site: Site, calls: Sequence[fx.Node], outs: Sequence[fx.Node]) -> None:
    """Gives the emitter a node for each value that the site replaces."""
    terms, match = [], site.match
    for attention, choice, call, out in zip(match.attentions, site.choices, calls, outs, strict=True):
        axes = attention.axes
        if attention.readouts:
            emit_readouts(emit, attention, emit.item(call, 1), choice.tf32, choice.policy, choice.readout_tile or ())
        terms.append(emit.shaped_like(out, (*axes.rows, axes.feature), match.result))
        for n, view in enumerate(attention.row_outputs):
            row = emit.shaped_like(emit.call(aten.select.int, emit.item(call, 1), 4, n), axes.rows, view)
            row = emit.with_strides_of(emit.call(aten.to.dtype, row, view.value.dtype, False, True), view.value)
            emit.known[view.value] = wrapped(emit, row, view, attention.sharding)
    total = functools.reduce(functools.partial(emit.call, aten.add.Tensor), terms)
    if len(terms) > 1:
        total = emit.call(aten.to.dtype, total, match.result.value.dtype)
    total = with_zero_gradients(emit, total, match)
    result = match.result.value
    sharding = match.attentions[0].sharding
    emit.known[result] = wrapped(emit, emit.with_strides_of(total, result), match.result, sharding)
    for value in (result, *(view.value for attention in match.attentions for view in attention.row_outputs)):
        if match.trains and not value.fake.requires_grad:
            emit.known[value] = emit.call(aten.detach.default, emit.known[value])
    if not emit.end.grad_enabled and any(step.grad_enabled for step in result.memory.changes):
        # Autograd forbids such a write to a view that was made under no_grad.
        emit.known[result] = emit.call(aten.detach.default, emit.known[result])


def _shared_producers(match: Match, choices: list[Choice]) -> Iterator[Value]:
    """The producers of a schedule's tensors. An earlier site may have made the schedule, from equal producers."""
    for attention, choice in zip(match.attentions, choices, strict=True):
        if choice.schedule_tile is not None:
            for value in _own_slots(find_mask(attention.spec.score), attention.slots)[1].tensors:
                yield from value.cache_key_values()


def _may_be_overwritten(match: Match) -> bool:
    """Whether anything can write to the result before the backward pass, which a matmul would allow."""
    memory = match.result.value.memory
    is_the_operators = len(match.attentions) == 1 and not match.attentions[0].part
    return is_the_operators and (bool(memory.changes) or any(value.escapes for value in memory.values))


def _emit_call(
    emit: Emitter, match: Match, attention: Attention, choice: Choice, shared: dict[Hashable, fx.Node]
) -> fx.Node:
    def once(where: Emitter, key: Hashable, make: Callable[[Emitter], fx.Node]) -> fx.Node:
        # Inductor does not merge identical calls of a custom operator.
        if (where.graph, key) not in shared:
            shared[where.graph, key] = make(where)
        return shared[where.graph, key]

    axes, device = attention.axes, attention.device
    operands = [_emit_operand(emit, attention, which) for which in range(3)]
    for check in attention.checks:
        once(
            emit.beside(check.indices),
            check,
            functools.partial(emit_check, check=check, attention=attention, followed=match.bypassed),
        )
    spec, (tensors, scalars) = choice.spec_of(attention), _captured(emit, attention.slots, device, attention.sharding)
    if choice.averages_values:
        mean = emit.call(aten.mean.dim, operands[2], [2, 3], dtype=torch.float32)
        shape = emit.shape([axes.size(name) for name in ("batch", "head", "feature")])
        tensors.append(emit.call(aten.expand.default, mean, shape))
    arguments = *operands, tensors, scalars, spec_text(spec, choice.policy)
    if attention.sharding.sequence:
        layout = [*(choice.schedule_tile or ())], *_ranks_of(emit, attention), choice.link_bandwidth
        return emit.call(torch.ops.fuseattn.sharded_attention.default, *arguments, *layout, _may_be_overwritten(match))
    attend = functools.partial(emit.call, torch.ops.fuseattn.attention.default)
    if attention.trains:
        attend = functools.partial(
            emit.call, torch.ops.fuseattn.trainable_attention.default, exposed=_may_be_overwritten(match)
        )
    if choice.schedule_tile is None:
        return attend(*arguments)
    mask, slots = _own_slots(find_mask(spec.score), attention.slots)
    read = frozenset().union(*(root.reads for root in mask.roots)) | {"query", "key"}
    sizes = tuple(axes.size(name) if name in read else 1 for name in ("batch", "head", "group", "query", "key"))
    tile = list(choice.schedule_tile)
    schedule = once(
        emit.outermost(slots.tensors),
        (mask, tuple(map(Value.cache_key, slots.tensors)), tuple(slots.scalars), sizes, choice.schedule_tile),
        lambda outer: outer.call(
            torch.ops.fuseattn.tile_schedule.default,
            *_captured(outer, slots, device, attention.sharding),
            mask_text(mask),
            outer.shape(sizes),
            tile,
            device,
        ),
    )
    return attend(*arguments, emit.passed_in(schedule), tile)


def _ranks_of(emit: Emitter, attention: Attention) -> tuple[Any, ...]:
    """The group that shares the sequence, this rank, and the queries and keys of each."""
    mesh, sequence, axes = attention.sharding.mesh, attention.sharding.sequence, attention.axes
    assert mesh is not None and sequence is not None
    lengths = sequence.lengths(sequence.query, axes.query), sequence.lengths(sequence.key, axes.key)
    return mesh.get_group(sequence.mesh_axis).group_name, sequence.rank, *map(emit.shape, lengths)


def _emit_operand(emit: Emitter, attention: Attention, which: int) -> fx.Node:
    held = replace(attention.axes, key=[*map(attention.sharding.local, attention.axes.key)])
    groups, view, dtype = held.of_operand(which), attention.operands[which].view, attention.dtypes[which]
    if which == 0 and attention.rest_of_q:
        axes = attention.axes
        parts = [
            emit.arranged(unwrapped(emit, x.value, attention.sharding), x, (*axes.rows, features), dtype, range(5))
            for x, features in ((view, axes.feature), (attention.rest_of_q.view, axes.rest))
        ]
        return emit.call(aten.cat.default, parts, 4)
    if attention.spec.operands[which] is None:
        node = emit.arranged(
            unwrapped(emit, view.value, attention.sharding, is_operand=True),
            view,
            groups,
            dtype,
            expand=(3, 4) if which else range(5),
        )
        return (
            emit.call(aten.detach.default, node) if emit.trains and attention.operands[which].stops_gradients else node
        )
    shape = emit.shape([product(variable.size for variable in group) for group in groups])
    return emit.call(aten.empty_strided.default, shape, [0] * 5, dtype=dtype, device=attention.device)


def _captured(
    emit: Emitter, slots: Slots, device: torch.device, sharding: Sharding
) -> tuple[list[fx.Node], list[object]]:
    tensors = [emit.on_device(unwrapped(emit, value, sharding), value, device) for value in slots.tensors]
    return tensors, emit.shape(slots.scalars)


def _own_slots(mask: Mask, slots: Slots) -> tuple[Mask, Slots]:
    """The mask with its slots numbered afresh, so that it is the same in every layer that shares it."""
    own, done = Slots(), dict[Expr, Expr]()

    def renumbered(expr: Expr) -> Expr | None:
        if expr.op == "load":
            return load(own.tensor(slots.tensors[expr.slot]), expr.dtype, (done[at] for at in expr.args))
        if expr.op == "scalar":
            return scalar(own.scalar(slots.scalars[expr.slot]), expr.value_as(Scalar).positive)
        return None

    keep, full = rewrite(mask.keep, renumbered, done), rewrite(mask.full, renumbered, done)
    return Mask(keep, full, mask.anchor and rewrite(mask.anchor, renumbered, done)), own
