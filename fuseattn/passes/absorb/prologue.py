"""Widens a match by the elementwise work that only an operand needs, such as a rotary embedding, where that pays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace

from ...ir.expr import Expr, operation_count
from ...ir.spec import MAX_NODES
from ..index.axes import Axes
from ..index.builder import RangeCheck, loaded_values
from ..index.lowering import Lowering, Slots
from ..index.maps import Indexer, until_settled, variables_in
from ..index.pointwise import Unsupported
from ..index.reductions import MATMULS
from ..index.strided import index_of, split_variables
from ..match.elementwise import ElementwiseBuilder, can_be_read_at, owned_by, unrounded
from ..match.operands import Operand
from ..match.result import Attention, Match
from ..trace.refusal import Refusal
from ..trace.sizes import Sizes, product
from ..trace.values import Value

# (with the work absorbed, without it, the bytes that a separate kernel would store) -> whether absorbing is faster
Pays = Callable[[Attention, Attention, int], bool]


def with_prologues(found: Match, sizes: Sizes, pays: Pays) -> Match:
    if len(found.attentions) > 1:
        return found
    (attention,) = found.attentions
    queries = () if attention.spec.latent else (0,)
    # A prologue on K or V runs once for each tile of queries, so its cost is known only if their number is.
    keys_and_values = (1, 2) if isinstance(attention.axes.size("query"), int) else ()
    for which in (*queries, *keys_and_values):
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
    needed = [*(other.view.value for other in attention.operands if other is not operand), *attention.slots.tensors]
    owned = owned_by(found.region, [*operand.bypassed[:1], root], needed)
    prologue = build_prologue(attention.indexer, operand, axes, attention.slots, owned)
    if (
        prologue is None
        or prologue.expr.op == "load"
        or not can_be_read_at(prologue.loaded, found.result.value.step, root)
    ):
        return found
    # Where Inductor runs a kernel over the operand anyway, as for a layer norm, that one does this work for free.
    if any(sizes.count(value.shape) >= elements and not _is_stored(value) for value in prologue.loaded):
        return found
    wider = absorbing(found, which, prologue)
    return (
        wider if wider and pays(wider.attentions[0], attention, elements * attention.dtypes[which].itemsize) else found
    )


def absorbing(found: Match, which: int, prologue: Prologue) -> Match | None:
    """The match with a prologue on Q, K or V. None where the spec would grow too large."""
    (attention,) = found.attentions
    rows = tuple(prologue.expr if n == which else row for n, row in enumerate(attention.spec.operands))
    spec = replace(attention.spec, operands=(rows[0], rows[1], rows[2]))
    if operation_count(*spec.roots) > MAX_NODES:
        return None
    return replace(
        found,
        attentions=(replace(attention, spec=spec, slots=prologue.slots),),
        absorbed=found.absorbed | prologue.absorbed,
        bypassed=found.bypassed | prologue.absorbed,
    )


def _is_stored(value: Value) -> bool:
    """Whether Inductor materialises a value in any case."""
    written = value in value.memory.writes
    return (
        value.op is None
        or value.escapes
        or value.replaced
        or written
        or value.name in (*MATMULS, "addmm", "convolution")
    )


@dataclass(frozen=True)
class Prologue:
    expr: Expr  # over the kernel's axes
    slots: Slots
    absorbed: frozenset[Value]
    loaded: frozenset[Value]
    checks: tuple[RangeCheck, ...]


def build_prologue(
    indexer: Indexer, operand: Operand, axes: Axes, slots: Slots, owned: Collection[Value]
) -> Prologue | None:
    """The expression for an operand whose features are `axes.feature`. It splits variables in a copy of the indexer."""
    root = operand.view.value
    if root not in owned:
        return None
    indexer = indexer.copy()

    def attempt() -> Prologue | None:
        split = replace(axes, **{f.name: split_variables(indexer, getattr(axes, f.name)) for f in fields(axes)})
        index = index_of(indexer, operand.view)
        builder = ElementwiseBuilder(indexer, owned, set(variables_in(index)) - set(split.feature))
        try:
            expr = builder.build(root, index)
        except Unsupported:
            return None
        if not any(not value.is_view for value in builder.absorbed) or not expr.dtype.is_float:
            return None
        lower = Lowering(indexer.sizes, split, Slots(list(slots.tensors), list(slots.scalars)))
        checks = tuple(replace(check, of_operand=True) for check in dict.fromkeys(builder.checks))
        lowered, absorbed = lower(unrounded(expr)), frozenset(builder.absorbed)
        return Prologue(lowered, lower.slots, absorbed, frozenset(loaded_values(expr)), checks)

    return until_settled(attempt)
