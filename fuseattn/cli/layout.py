"""The report as text and tables."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from rich.console import RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

from ..cost.gpus import Gpu
from ..passes.findings import Fusion
from ..report import listings, prologues
from ..report.details import roofline_seconds, score_count, tiling_of
from ..report.findings import Finding
from ..report.formulas import formula
from ..report.sites import NO_ATTENTION, Site, absorbed_text, headline, sums, winners_text
from ..report.tile_map import Tile, skipped_share
from ..report.training import learned_tensors
from ..report.words import WIDTH, counted, in_bytes, in_flops, in_percent, in_seconds, rounded
from .rows import Row, rows_of
from .terminal import table, text

_PLAIN_OUTPUT = "weighted / row_sum"
_BACKWARD = {"Backward traffic": "backward_hbm_bytes", "Saved for backward": "saved_bytes"}
_Facts = dict[str, str | list[str] | None]


def report_parts(findings: Sequence[Finding], gpu: Gpu, show: Sequence[str]) -> Iterator[RenderableType]:
    if not findings:
        yield text(NO_ATTENTION)
        return
    rates = f"{in_flops(gpu.half_flops)}/s in 16 bits, {in_bytes(gpu.bandwidth)}/s"
    yield text(f"Planned for the {gpu.name}: {rates}, ridge {gpu.ridge:.0f} FLOP/byte.")
    rows = rows_of(findings)
    for row in rows:
        yield from ("", _heading(row), _indented(_facts(row, whole_formulas="formulas" in show)))
        if row.fusion:
            yield from ("", _indented(_figures(row, row.fusion)))
            yield from _graphs(row.fusion) if "graph" in show else ()
            yield from _kernel(row.fusion) if "kernel" in show else ()
    training = [row for row in rows if row.trains]
    yield from ("", _totals(rows))
    yield from ("", _backward_totals(training)) if training else ()
    yield from ("", text(headline([finding.site for finding in findings]), "bold"))
    yield text("Before is eager's traffic, op by op. Shapes are [batch x heads, length, size].", "dim")
    if training:
        yield text("Figures are of the forward pass unless they say backward or saved.", "dim")
    if any(row.site.masked_by_data for row in rows):
        yield text("Where a mask depends on data, figures marked <= or >= are bounds.", "dim")


def _indented(part: RenderableType) -> Padding:
    return Padding.indent(part, 2)


def _heading(row: Row) -> Text:
    heading = text(row.name, "bold")
    if len(row.sites) > 1:
        heading.append(f" ({len(row.sites)} sites{_layer_numbers(row)})", "not bold")
    return heading


def _layer_numbers(row: Row) -> str:
    """What a single star stands for, if that is evenly spaced or short."""
    stars = [n for n, part in enumerate(row.name.split(".")) if part == "*"]
    parts = [site.module.split(".")[stars[0]] for site in row.sites] if len(stars) == 1 else []
    if not parts or not all(part.isdecimal() for part in parts):
        return ""
    numbers = list(map(int, parts))
    first, step, last = numbers[0], numbers[1] - numbers[0], numbers[-1]
    if len(numbers) > 3 and step > 0 and numbers == list(range(first, last + 1, step)):
        return f": {first} to {last}" if step == 1 else f": {first}, {first + step}, ..., {last}"
    return f": {', '.join(parts)}" if len(parts) <= 8 else ""


def _facts(row: Row, whole_formulas: bool) -> Table:
    site = row.site
    facts: _Facts = {"Source": site.source and PurePath(site.source).name}
    if row.fusion:
        facts |= _fused_facts(row, row.fusion, whole_formulas)
    else:
        facts |= {"Declined": site.reason, "Hint": site.hint}
    grid = Table.grid(Column(min_width=9, no_wrap=True), Column(overflow="fold"), padding=(0, 1, 0, 0))
    for label, words in facts.items():
        for n, line in enumerate(filter(None, words if isinstance(words, list) else [words])):
            grid.add_row(text("" if n else label, "yellow" if label == "Declined" else "dim"), text(line))
    return grid


def _fused_facts(row: Row, fusion: Fusion, whole_formulas: bool) -> _Facts:
    site = row.site
    shapes = zip("qkv", (site.query_shape, site.key_shape, site.value_shape), strict=True)
    tensors = enumerate(fusion.attention.slots.tensors)
    learned = learned_tensors(fusion) if row.trains else []
    skipped = f"{row.at_least}{in_percent(row.mean('tiles_skipped'))} skipped"
    if likely := skipped_share(tiling_of(fusion), Tile.SKIPPED_IF_ANCHORED):
        skipped += f"; >= {in_percent(likely)} if every query sees a key"
    if fusion.choice.averages_values:
        skipped += "; a query that sees no key takes the mean of V, which is computed once"
    return {
        "Shapes": "  ".join([*(f"{name} {list(shape or ())}" for name, shape in shapes), f"{site.dtype}"]),
        "Mask": site.mask or "none",
        "Score": site.score,
        **_other_formulas(fusion, whole_formulas),
        "Dropout": f"{site.dropout:.3g} of the weights, with no stored mask" if site.dropout else None,
        "Tensors": [f"tensor{slot} {listings.type_text(x)}" + ", learned" * (x in learned) for slot, x in tensors],
        "Absorbed": absorbed_text(site.absorbed, row.mean("absorbed_bytes")) if site.absorbed else "nothing",
        "Variant": f"{site.variant}: {site.variant_reason}",
        "Kernel": fusion.estimate.summary,
        "Calibrated": winners_text(site),
        "Tiles": skipped,
        "Matrix": _score_matrix(fusion),
    }


def _other_formulas(fusion: Fusion, whole: bool) -> dict[str, str]:
    spec, line = fusion.attention.spec, formula if whole else prologues.summary
    found = {name: line(row) for name, row in zip(("Queries", "Keys", "Values"), spec.operands, strict=True) if row}
    if (output := formula(spec.output)) != _PLAIN_OUTPUT:
        found["Output"] = output
    return found | {"Each row": "; ".join(map(formula, spec.row_outputs))}


def _score_matrix(fusion: Fusion) -> str:
    count, region = score_count(fusion), fusion.match.region
    after = counted(fusion.estimate.score_crossings, "time") if fusion.estimate.score_crossings else "never"
    if not (crossings := fusion.traffic.crossings(region, count) // len(fusion.match.attentions)):
        if fusion.estimate.score_crossings:
            return f"the heads are wide, so scores cross HBM {after}; eager runs torch's own fused kernel here"
        return "never in HBM: eager runs torch's own fused kernel here"
    size = in_bytes(count * min(region, key=lambda value: value.position).dtype.itemsize)
    return f"{size} of scores cross HBM {counted(crossings, 'time')} before, {after} after"


def _figures(row: Row, fusion: Fusion) -> Table:
    figures = table(["Each site" if len(row.sites) > 1 else "", "Before", "After", ""])
    figures.columns[-1].justify = "left"
    for label, field, unit in (("HBM traffic", "hbm_bytes", in_bytes), ("FLOPs", "flops", in_flops)):
        before, after = row.mean(f"{field}_before"), row.mean(f"{field}_after")
        figures.add_row(label, unit(before), row.at_most + unit(after), _saving(before, after, row.at_least))
    ridge = f"ridge {fusion.estimate.peak_flops / fusion.gpu.bandwidth:.0f}"
    intensities = rounded(row.intensity("before")), "~ " * row.site.masked_by_data + rounded(row.intensity("after"))
    figures.add_row("FLOP/byte", *intensities, text(ridge, "dim"))
    before, after = row.mean("peak_bytes_before"), row.mean("peak_bytes_after")
    figures.add_row("Peak memory", in_bytes(before), in_bytes(after), _saving(before, after))
    least = roofline_seconds(fusion, row.mean("flops_before"), row.mean("hbm_bytes_before"))
    predicted = row.at_most + in_seconds(row.mean("predicted_seconds"))
    figures.add_row("Predicted time", f">= {in_seconds(least)}", predicted)
    for label, field in _BACKWARD.items() if row.trains else ():
        before, after = row.mean(f"{field}_before"), row.mean(f"{field}_after")
        figures.add_row(label, in_bytes(before), in_bytes(after), _saving(before, after))
    return figures


def _saving(before: float, after: float, bound: str = "") -> Text:
    return text(f"{bound}{rounded(before / after)}x less" if before > 1.05 * after > 0 else "", "green")


def _totals(rows: Sequence[Row]) -> Table:
    def cells(sites: Sequence[Site]) -> list[str]:
        at_most = "<= " * any(site.masked_by_data for site in sites)
        seconds = [site.predicted_seconds for site in sites if site.predicted_seconds is not None]
        return [
            str(len(sites)),
            in_bytes(sum(site.hbm_bytes_before for site in sites)),
            at_most + in_bytes(sum(site.hbm_bytes_after for site in sites)),
            at_most + in_seconds(sum(seconds)) if seconds else "-",
        ]

    totals = table(["Where", "Variant", "Sites", "HBM before", "HBM after", "Fused time"], words=2)
    for row in rows:
        variant = text(row.site.variant) if row.site.variant else text("declined", "yellow")
        totals.add_row(text(row.label), variant, *cells(row.sites), end_section=row is rows[-1])
    totals.add_row("Total", "", *cells([site for row in rows for site in row.sites]), style="bold")
    return totals


def _backward_totals(rows: Sequence[Row]) -> Table:
    def cells(sites: Sequence[Site]) -> list[str]:
        return [in_bytes(count) for field in _BACKWARD.values() for count in sums(sites, field)]

    totals = table(["Backward", "HBM before", "HBM after", "Saved before", "Saved after"])
    for row in rows:
        totals.add_row(text(row.label), *cells(row.sites), end_section=row is rows[-1])
    totals.add_row("Total", *cells([site for row in rows for site in row.sites]), style="bold")
    return totals


def _graphs(fusion: Fusion) -> Iterator[RenderableType]:
    subgraphs = listings.Subgraphs(fusion)
    before = table(["Graph before", "Result", "HBM"], words=2)
    operations = subgraphs.before()
    room = max(24, WIDTH - len("  " * 3 + "12.3 GB") - max(len(operation.result) for operation in operations))
    for call, result, hbm_bytes in operations:
        moved = in_bytes(hbm_bytes) if hbm_bytes else ""
        before.add_row(_hanging(call, room), text(result), moved, style=None if moved else "dim")
    after = table(["Graph after"])
    for line in subgraphs.after():
        after.add_row(_hanging(line, WIDTH - 2))
    yield from ("", _indented(before), "", _indented(after))


def _hanging(line: str, width: int) -> Text:
    return Text("\n").join(map(text, textwrap.wrap(line, width, subsequent_indent=" " * 6)))


def _kernel(fusion: Fusion) -> Iterator[RenderableType]:
    yield from ("", Syntax(listings.kernel_source(fusion), "python", theme="ansi_dark", word_wrap=True))
