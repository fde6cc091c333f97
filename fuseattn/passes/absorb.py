"""Widens a match by the elementwise work around it, as far as the cost model says that this pays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..ir.expr import walk
from ..ir.spec import MAX_NODES
from .contractions import Candidate
from .match import Attention, Match, match
from .neighbours import Prologue, can_wait, lift_prologue, owned_by
from .normalisers import MATMULS
from .refusal import NotAttention, Refusal
from .sizes import Sizes, product
from .tail import longer_tails
from .trace import Step, Value

# Whether the first attention is faster than the second plus a kernel that stores so many bytes.
Pays = Callable[[Attention, Attention, int], bool]
_MAX_TAILS = 3


def with_epilogue(
    plain: Match, candidate: Candidate, sizes: Sizes, siblings: Sequence[Candidate], before: Step | None, pays: Pays
) -> Match:
    tails = longer_tails(candidate.second.result, before)
    for tail in [tail for tail in tails if _can_end_at(plain, tail[-1].step) and _vanishes(plain, tail)][:_MAX_TAILS]:
        with contextlib.suppress(Refusal, NotAttention):
            longer = match(candidate, sizes, siblings, tail)
            stored = sizes.count(tail[-1].shape) * tail[-1].dtype.itemsize
            if longer.result.value is tail[-1] and pays(longer.attentions[0], plain.attentions[0], stored):
                return longer
    return plain


def _can_end_at(plain: Match, end: Step) -> bool:
    """Whether the operator can run that late, with no cache copied to save it and no reader of a statistic moved."""
    attention = plain.attentions[0]
    readers = (user for view in attention.row_outputs for user in view.value.live_users() if user not in plain.region)
    in_time = all(user.step.number > end.number for user in readers)
    return in_time and can_wait(attention.inputs, end, plain.result.value)


def _vanishes(plain: Match, tail: Sequence[Value]) -> bool:
    """A node that reads only a shape or a type, as `view_as` does, would keep the unfused attention in the graph."""
    start = plain.result.value
    inner = [start, *(value for value in tail[:-1] if value.position > start.position)]
    homes = {node for value in inner for node, _ in value.homes}
    gone = homes.union(value.step.node for value in tail)
    return all(user in gone or not user.users for node in homes for user in node.users)


def with_prologues(found: Match, sizes: Sizes, pays: Pays) -> Match:
    if len(found.attentions) > 1:
        return found
    # The keys' work is repeated for each tile of queries, so their number must be known.
    for which in range(
        found.attentions[0].spec.latent, 3 if isinstance(found.attentions[0].axes.size("query"), int) else 1
    ):
        with contextlib.suppress(Refusal):
            found = _with_prologue(found, which, sizes, pays)
    return found


def _with_prologue(found: Match, which: int, sizes: Sizes, pays: Pays) -> Match:
    (attention,) = found.attentions
    operand, features = attention.operands[which], attention.axes.of_operand(which)[4]
    root, axes = operand.view.value, replace(attention.axes, feature=features)
    elements = sizes.count(variable.size for variable in operand.view.variables)
    if attention.spec.operands[which] or elements != sizes.count(root.shape):
        return found
    if not isinstance(product(variable.size for variable in features), int):
        return found
    kept = [*(other.view.value for other in attention.operands if other is not operand), *attention.slots.tensors]
    owned = owned_by(found.region, [*operand.bypassed[:1], root], kept)
    prologue = lift_prologue(attention.indexer, operand, axes, attention.slots, owned)
    if prologue is None or prologue.expr.op == "load" or not can_wait(prologue.loaded, found.result.value.step, root):
        return found
    # Where Inductor runs a kernel over the operand anyway, as for a layer norm, that one does this work for free.
    if any(sizes.count(value.shape) >= elements and not _is_stored(value) for value in prologue.loaded):
        return found
    wider = absorbing(found, which, prologue)
    return (
        wider if wider and pays(wider.attentions[0], attention, elements * attention.dtypes[which].itemsize) else found
    )


def absorbing(found: Match, which: int, prologue: Prologue) -> Match | None:
    """None where the spec would grow too large."""
    (attention,) = found.attentions
    rows = tuple(prologue.expr if n == which else row for n, row in enumerate(attention.spec.operands))
    spec = replace(attention.spec, operands=(rows[0], rows[1], rows[2]))
    if sum(bool(expr.args) for expr in walk(*spec.roots)) > MAX_NODES:
        return None
    return replace(
        found,
        attentions=(replace(attention, spec=spec, slots=prologue.slots),),
        absorbed=found.absorbed | prologue.absorbed,
        bypassed=found.bypassed | prologue.absorbed,
    )


def _is_stored(value: Value) -> bool:
    """Whether a value lies in memory, whoever reads it."""
    written = value in value.memory.writes
    return (
        value.op is None
        or value.escapes
        or value.replaced
        or written
        or value.name in (*MATMULS, "addmm", "convolution")
    )
