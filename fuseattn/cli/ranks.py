"""The part of a report that `--ranks` adds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from ..report.findings import Finding
from ..report.ranks import projected
from ..report.words import in_bytes, in_seconds
from .rows import rows_of
from .terminal import table, text


def ranks_parts(findings: Sequence[Finding], ranks: int) -> Iterator[RenderableType]:
    if not (rows := [row for row in rows_of(findings) if row.fusion]):
        return
    figures = table([f"On {ranks} ranks", "Exchange", "Sent", "Memory", "Time"], words=2)
    for row in rows:
        if found := row.fusion and projected(row.fusion, ranks):
            cells = in_bytes(found.bytes_sent), in_bytes(found.peak_bytes), in_seconds(found.seconds)
            figures.add_row(text(row.label), found.exchange, *cells)
        else:
            figures.add_row(text(row.label), "cannot be sharded so", "-", "-", "-")
    yield from ("", figures, "")
    yield text("These are projections for one site's forward pass, on the busiest of so many H100s.", "dim")
