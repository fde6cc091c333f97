"""The source of the functions that specialise the forward-mode kernel to a site."""

from __future__ import annotations

import functools

from ...ir.analysis.masks import without_mask
from ...ir.spec import Spec
from ...ir.tangents import D_DOTS, score_tangent
from ...ir.training import row_factor
from ...ir.weights import as_computed
from .contract import Source
from .printer import Printer
from .source import Setting


@functools.lru_cache(maxsize=256)
def tangent_source(spec: Spec, setting: Setting, slots: tuple[tuple[int, int], ...]) -> Source[None]:
    """`masked` and `unmasked` give the scores and their tangents, from that of the dot products in `tile.source`."""
    functions = []
    # A loaded mask may have a tangent even where it is zero.
    for name, score in (("masked", spec.score), ("unmasked", spec.score if slots else without_mask(spec.score))):
        printer, computed = Printer(setting.signature, setting.half, {D_DOTS: "tile.source"}), as_computed(score)
        parts = (printer.name(part) for part in (computed, score_tangent(computed, dict(slots))))
        tiles = ", ".join(f"tl.where(True, {part}, tile.dots)" for part in parts)
        functions.append(printer.function(name, "tile, at, query, key", tiles))
    printer = Printer(setting.signature)
    functions.append(printer.function("row_factor", "row_max, row_sum, at, query", printer.name(row_factor(spec))))
    return Source("\n\n".join(functions), None)
