"""The source of the functions that specialise the kernels to a site."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.expr import Expr, const, walk
from ..ir.masks import Mask, find_mask, without_mask
from ..ir.scores import distance_function, separate_distances, split_scale, with_distance_table
from ..ir.spec import Spec
from ..ir.tiles import RowBounds, key_ranges
from .printer import Printer, Signature


@dataclass(frozen=True)
class SiteSource:
    text: str
    # The positive factor left out of each score function, to join log2(e) in the exponent. None where unsafe.
    masked_scale: float | None
    unmasked_scale: float | None


def site_source(spec: Spec, signature: Signature, half: bool, ragged: bool, staged: Expr | None) -> SiteSource:
    """With `half` operands the score may use approximate functions. The kernel itself supplies the `staged` load.

    If the score has a `distance_function`, the last tensor is its table.
    """
    tabulated = distance_function(spec.score)
    ranges = key_ranges(find_mask(spec.score))
    functions, scales = [], []
    for name, expr in (("masked", spec.score), ("unmasked", without_mask(spec.score))):
        body, scale = (half and split_scale(expr)) or (expr, None)
        scales.append(scale)
        body = with_distance_table(body, tabulated, len(signature.ranks) - 1)
        printer = Printer(signature, approximate=half, staged=staged, keys_exist=name == "unmasked" or not ragged)
        result = printer.name(separate_distances(body) if half else body)
        if "score" not in body.reads:
            result = f"tl.where(tile[0] == tile[0], {result}, {result})"
        functions.append(printer.function(name, "tile, at, query, key", result))

    printer = Printer(signature)
    ends = ", ".join(f"(zero + {printer.name(end)}).to(tl.int32)" for end in (*ranges.visit, *ranges.full))
    printer.lines.append("zero = first_query * 0")
    functions.append(printer.function("key_ranges", "at, first_query, last_query", ends))

    printer = Printer(signature, approximate=half and spec.dtype.is_half)
    result = printer.name(spec.output)
    functions.append(printer.function("output", "weighted, row_max, row_sum, at, query, feature", result))

    printer = Printer(signature)
    results = "".join(f"{printer.name(expr)}, " for expr in spec.row_outputs) or "row_sum,"
    functions.append(printer.function("row_outputs", "row_max, row_sum, at, query", f"({results})"))

    if staged is not None:
        printer = Printer(signature)
        offsets = printer.offsets(staged, lambda at: not at.reads & {"query", "key"})
        functions.append(printer.function("staged_offset", "at", " + ".join(["at[0].to(tl.int64) * 0", *offsets])))
    return SiteSource("\n\n".join(functions), *scales)


def schedule_source(mask: Mask, signature: Signature) -> tuple[str, bool]:
    """The source, and whether it evaluates something on whole tiles and not on their edges alone."""
    bounds = RowBounds(scan=True)
    printer = Printer(signature)
    ever, always, kept = bounds.of(mask.keep)[1], bounds.of(mask.full)[0], bounds.of(mask.keep)[0]
    results = ", ".join(f"(key >= 0) & {printer.name(condition)}" for condition in (ever, always, kept))
    columns = printer.function("classify", "at, first_query, last_query, query, key", results)
    printer = Printer(signature)
    anchor = f"(key >= 0) & {printer.name(mask.anchor or const(True))}"
    scans = any(expr.op.startswith("tile_") and "key" in expr.reads for expr in walk(ever, always, kept))
    return columns + "\n\n" + printer.function("anchor", "at, query, key", anchor), scans


def table_source(function: Expr, signature: Signature) -> str:
    printer = Printer(signature, keys_exist=True)
    return printer.function("entry", "at, query, key", printer.name(function))
