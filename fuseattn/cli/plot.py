"""The roofline with each site before and after, and the tiles of each mask."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ..cost.gpus import Gpu
from ..cost.problem import ceil_div
from ..passes.findings import Fusion
from ..report.details import roofline_seconds, tiling_of
from ..report.findings import Finding
from ..report.tile_map import Tile, Tiling, tile_map
from ..report.words import in_percent, printable
from .rows import Row, rows_of

_STYLE: Any = {"text.usetex": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_TILES = {
    Tile.SKIPPED: ("skipped", "#f7f7f7"),
    Tile.SKIPPED_IF_ANCHORED: ("skipped if every query sees a key", "#cfcfcf"),
    Tile.BY_DATA: ("depends on the data", "#b39ddb"),
    Tile.PARTIAL: ("partly masked", "#f0a848"),
    Tile.FULL: ("computed in full", "#3b75af"),
}
_MAPS_IN_A_ROW = 3
_TERA = 1e12


def draw(findings: Sequence[Finding], gpu: Gpu, path: Path) -> None:
    rows = [(row, row.fusion) for row in rows_of(findings) if row.fusion]
    masks: dict[Tiling, list[Row]] = {}
    for row, fusion in rows:
        if row.site.mask:
            masks.setdefault(tiling_of(fusion), []).append(row)
    heights = [4.4 + 0.18 * len(rows), 3.6 * ceil_div(len(masks), _MAPS_IN_A_ROW)][: 1 + bool(masks)]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        handles = _roofline(panels[0].subplots(), rows, gpu)
        panels[0].legend(handles=handles, loc="outside lower left", frameon=False)
        for n, (tiling, sharing) in enumerate(masks.items(), start=1):
            grid = ceil_div(len(masks), _MAPS_IN_A_ROW), min(len(masks), _MAPS_IN_A_ROW)
            _tiles(panels[1].add_subplot(*grid, n), tiling, sharing)
        if masks:
            drawn = sorted({Tile(kind) for tiling in masks for kind in tile_map(tiling)[0].unique().tolist()})
            patches = [Patch(label=_TILES[kind][0], facecolor=_TILES[kind][1], edgecolor="0.6") for kind in drawn]
            panels[1].legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
        # Saved straight to the file, a failure would leave a stump in place of an earlier plot.
        figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower(), dpi=150)
    path.write_bytes(picture.getvalue())


def _label(words: str, width: int, lines: int) -> str:
    """Between dollar signs, matplotlib would read mathematics."""
    return textwrap.fill(printable(words), width, max_lines=lines, placeholder=" ...").replace("$", r"\$")


def _roofline(axes: Axes, rows: Sequence[tuple[Row, Fusion]], gpu: Gpu) -> list[Line2D]:
    def marker(label: str, colour: str, filled: bool = True) -> Line2D:
        return Line2D([], [], marker="o", ls="", color=colour, mfc=colour if filled else "white", label=label)

    handles = [marker("before: eager, op by op, at best", "0.3", filled=False), marker("after: predicted", "0.3")]
    for n, (row, fusion) in enumerate(rows):
        least = roofline_seconds(fusion, row.mean("flops_before"), row.mean("hbm_bytes_before"))
        before = row.intensity("before"), row.mean("flops_before") / least / _TERA
        after = row.intensity("after"), row.mean("flops_after") / row.mean("predicted_seconds") / _TERA
        colour = f"C{n}"
        axes.plot(*before, "o", color=colour, mfc="white", ms=7, zorder=3)
        axes.plot(*after, "o", color=colour, ms=7, zorder=3)
        axes.annotate("", after, before, arrowprops={"arrowstyle": "->", "color": colour, "shrinkA": 5, "shrinkB": 5})
        skipped = f", {row.at_least}{in_percent(row.mean('tiles_skipped'))} skipped" * bool(row.site.mask)
        count = f" ({len(row.sites)} sites)" * (len(row.sites) > 1)
        handles.append(marker(_label(f"{row.label}{count}: {row.site.variant}{skipped}", 110, 1), colour))

    intensities = [row.intensity(when) for row, _ in rows for when in ("before", "after")]
    for peak, bits in {fusion.estimate.peak_flops: 8 * fusion.problem.itemsize for _, fusion in rows}.items():
        ridge = peak / gpu.bandwidth
        corners = [min(*intensities, ridge) / 3, ridge, max(*intensities, gpu.ridge) * 3]
        axes.plot(corners, [min(peak, x * gpu.bandwidth) / _TERA for x in corners], color="0.25", lw=1.5)
        words = f"ridge {ridge:.0f} FLOP/byte, {peak / _TERA:.0f} TFLOP/s in {bits} bits"
        axes.annotate(words, (corners[-1], peak / _TERA), (-4, 6), textcoords="offset points", ha="right")
    axes.set(xscale="log", yscale="log", xlabel="FLOP/byte of HBM traffic", ylabel="TFLOP/s")
    axes.set_title(_label(f"Attention on the {gpu.name}", 80, 1), loc="left", fontweight="bold")
    axes.margins(x=0, y=0.12)
    axes.grid(color="0.92")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    return handles


def _tiles(axes: Axes, tiling: Tiling, rows: Sequence[Row]) -> None:
    tiles = tile_map(tiling)
    lengths = tiling.sizes[3:]
    height, width = (ceil_div(length, size) * size for length, size in zip(lengths, tiling.tile, strict=True))
    colours = ListedColormap([_TILES[kind][1] for kind in Tile])
    axes.imshow(
        tiles[0].numpy(), colours, vmin=0, vmax=len(Tile) - 1, extent=(0, width, height, 0), aspect="auto",
        interpolation="nearest",
    )  # fmt: skip
    axes.set(xlim=(0, lengths[1]), ylim=(lengths[0], 0), xlabel="key", ylabel="query", box_aspect=1)
    axes.locator_params(nbins=4, integer=True)
    name = rows[0].label + " and others" * (len(rows) > 1) + ", first head" * (len(tiles) > 1)
    axes.set_title(f"{_label(name, 38, 2)}\n{_label(rows[0].site.mask or '', 38, 3)}", fontsize=8)
