"""Folds the reading of a cache into the kernel's loads: paging, a choice of keys for each query, and dequantisation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ...cost.decisions import FEW_QUERIES
from ...ir.expr import Expr, walk
from ..match.elementwise import can_be_read_at, owned_by
from ..match.result import Attention, Match
from ..trace.refusal import Refusal
from .prologue import Prologue, absorbing, build_prologue


def with_cache_loads(found: Match, variant_of: Callable[[Attention], str | None]) -> Match:
    """K and V are taken together, since one gather may give both."""
    if len(found.attentions) > 1:
        return found
    query, *operands = found.attentions[0].operands
    queries = found.attentions[0].axes.size("query")
    few_queries = found.attentions[0].spec.latent or found.attentions[0].indexer.sizes.example(queries) <= FEW_QUERIES
    first = [value for operand in operands for value in (*operand.bypassed[:1], operand.view.value)]
    owned = owned_by(found.region, first, [query.view.value, *found.attentions[0].slots.tensors], gathers=True)
    for which in (1, 2):
        with contextlib.suppress(Refusal):
            (attention,) = found.attentions
            operand = attention.operands[which]
            axes = replace(attention.axes, feature=attention.axes.of_operand(which)[4])
            prologue = build_prologue(attention.indexer, operand, axes, attention.slots, owned)
            if not prologue or not can_be_read_at(prologue.loaded, found.result.value.step, operand.view.value):
                continue
            wider = absorbing(found, which, prologue)
            variant = wider and variant_of(wider.attentions[0])
            if (
                wider
                and variant
                and (_reads_a_cache(prologue) or (_gathers(prologue) and (variant == "decode" or few_queries)))
            ):
                checks = (*attention.checks, *prologue.checks)
                found = replace(wider, attentions=(replace(wider.attentions[0], checks=checks),))
    return found


def _rows_loaded(prologue: Prologue) -> list[Expr]:
    return [expr for expr in walk(prologue.expr) if expr.op == "load" and {"key", "feature"} <= expr.reads]


def _gathers(prologue: Prologue) -> bool:
    return any("load" in at.reads for load in _rows_loaded(prologue) for at in load.args)


def _reads_a_cache(prologue: Prologue) -> bool:
    """Quantized or paged. A mere reordering of a sequence's keys is better copied, for the faster prefill kernel."""
    for load in _rows_loaded(prologue):
        looked_up = frozenset().union(*(at.reads for at in load.args if "load" in at.reads))
        direct = frozenset().union(*(at.reads for at in load.args if "load" not in at.reads))
        is_pool = bool((looked_up - direct) & {"batch", "head"}) or "key" in looked_up & direct
        if load.dtype.is_byte or is_pool:
            return True
    return False
