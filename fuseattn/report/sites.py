"""The report and its text."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import PurePath

from .words import WIDTH, counted, in_bytes, printable, tallied

NO_ATTENTION = "fuseattn found no attention."
TRAINING_FIELDS = (
    "dropout",
    "backward_hbm_bytes_before",
    "backward_hbm_bytes_after",
    "saved_bytes_before",
    "saved_bytes_after",
)
# What runs a site on a device that has no kernels of ours.
RUNS_AS = {
    "sdpa": "torch's own attention, left as it is",
    "as_written": "the program's own operators",
    "torch_kernel": "torch's fused kernel, inside fuseattn's operator",
    "blocks": "torch operators in blocks, inside fuseattn's operator",
}
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Site:
    """One attention: a softmax, or another function of the scores, between two matmuls."""

    fused: bool
    variant: str | None  # "prefill" or "decode"; None if declined
    reason: str | None  # why it was declined; None if fused
    hint: str | None  # what would make it fuse, where something would
    module: str  # its name in `named_modules()`; empty for the model itself or a plain function
    source: str | None  # "file:line"
    hbm_bytes_before: int  # eager's traffic, operator by operator
    hbm_bytes_after: int
    _: KW_ONLY  # the rest describe a fused site
    absorbed: tuple[str, ...] = ()  # the ATen operators before the first matmul and after the second that it replaces
    absorbed_bytes: int = 0  # their part of `hbm_bytes_before`
    query_shape: tuple[int, int, int] | None = None  # (batch times heads, length, features)
    key_shape: tuple[int, int, int] | None = None
    value_shape: tuple[int, int, int] | None = None
    dtype: str | None = None  # of the operands
    mask: str | None = None  # the condition that a visible key meets; None if all do
    score: str | None = None  # what the softmax sees of a visible key
    variant_reason: str | None = None
    masked_by_data: bool = False  # if so, the figures after fusion are the worst that the data allows
    tiles_skipped: float | None = None  # a share, from 0 to 1
    flops_before: int | None = None  # of the two matmuls
    flops_after: int | None = None
    peak_bytes_before: int | None = None  # of what the site allocates, its result included
    peak_bytes_after: int | None = None
    predicted_seconds: float | None = None
    dropout: float | None = None  # the share of the weights that it drops
    backward_hbm_bytes_before: int | None = None  # these four are None where the site needs no gradients
    backward_hbm_bytes_after: int | None = None
    saved_bytes_before: int | None = None  # for the backward pass
    saved_bytes_after: int | None = None
    # On its tensors' own device: "kernels", or a key of `RUNS_AS`, and then all else describes an H100. None on meta.
    runs_as: str | None = None
    # The kernel family that calibration chose, or "torch" for torch's own kernel. None until it has run.
    winner: str | None = None
    backward_winner: str | None = None

    def __str__(self) -> str:
        place = " at ".join(filter(None, (self.module, self.source)))
        if self.fused:
            outcome = f"fused as {self.variant}, HBM traffic {_traffic(self.hbm_bytes_before, self.hbm_bytes_after)}"
            outcome += f" on a GPU; this device runs {RUNS_AS[self.runs_as]}" if self.runs_as in RUNS_AS else ""
            outcome += f"; {winners}" if (winners := winners_text(self)) else ""
        else:
            outcome = f"declined: {self.reason}" + (f" (hint: {self.hint})" if self.hint else "")
        return printable(f"{place}: {outcome}" if place else outcome)


@dataclass(frozen=True)
class Report:
    """Every attention that a call executes, in order."""

    sites: list[Site]

    def __str__(self) -> str:
        if not self.sites:
            return NO_ATTENTION
        entries = (_entry([self.sites[n] for n in row]) for row in folded(self.sites))
        total = f"HBM traffic, eager operator by operator -> now: {_traffic(*sums(self.sites, 'hbm_bytes'))}"
        backward = (f"In all, {line}" for line in _backward_lines(self.sites))
        return "\n".join([headline(self.sites), *itertools.chain.from_iterable(entries), "", total, *backward])


def headline(sites: Sequence[Site]) -> str:
    return f"fuseattn fused {sum(site.fused for site in sites)} of {counted(len(sites), 'attention site')}."


def folded(sites: Sequence[Site]) -> list[list[int]]:
    """The positions of the sites that differ only in their layer's number, and in which of them pays for a mask."""
    rows: dict[Site, list[int]] = {}
    for n, site in enumerate(sites):
        before = 0 if site.fused else site.hbm_bytes_before
        key = replace(site, module=_NUMBER.sub("*", site.module), hbm_bytes_before=before, absorbed_bytes=0)
        key = replace(key, saved_bytes_before=None, saved_bytes_after=None)
        rows.setdefault(key, []).append(n)
    return list(rows.values())


def shared_name(sites: Sequence[Site]) -> str:
    """With a star for each number that differs."""
    columns = zip(*(site.module.split(".") for site in sites), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns) or "(top level)"


def absorbed_text(names: Sequence[str], count: float) -> str:
    return f"{tallied(names)} ({in_bytes(count)} of eager's traffic)"


def winners_text(site: Site) -> str | None:
    passes = {"forward": site.winner, "backward": site.backward_winner}
    kernels = {way: "torch's own" if name == "torch" else f"the {name}" for way, name in passes.items() if name}
    return "; ".join(f"the {way} pass runs {which} kernel" for way, which in kernels.items()) or None


def _entry(sites: list[Site]) -> list[str]:
    site = sites[0]
    details = [] if site.source is None else [f"at {PurePath(site.source).name}"]
    if site.fused:
        before, after = sum(s.hbm_bytes_before for s in sites), sum(s.hbm_bytes_after for s in sites)
        details.append(f"fused as {site.variant}: {_traffic(before, after)}")
        if site.runs_as in RUNS_AS:
            details.append(f"that is the plan for a GPU; this device runs {RUNS_AS[site.runs_as]}")
        if winners := winners_text(site):
            details.append(f"calibrated: {winners}")
        if site.absorbed:
            details.append(f"absorbed: {absorbed_text(site.absorbed, sum(s.absorbed_bytes for s in sites))}")
        details += [f"dropout: {site.dropout:.3g}"] if site.dropout else []
        details += _backward_lines(sites)
    else:
        details += [f"declined: {site.reason}", *([f"hint: {site.hint}"] if site.hint else [])]
    heading = printable(shared_name(sites)) + (f" ({len(sites)} sites)" if len(sites) > 1 else "")
    return [
        "",
        textwrap.fill(heading, WIDTH),
        *(textwrap.fill(printable(d), WIDTH, initial_indent="  ", subsequent_indent="    ") for d in details),
    ]


def sums(sites: Sequence[Site], figure: str) -> tuple[int, int]:
    """Before and after, over the sites that have the figure."""
    before, after = (sum(getattr(site, f"{figure}_{when}") or 0 for site in sites) for when in ("before", "after"))
    return before, after


def _backward_lines(sites: Sequence[Site]) -> list[str]:
    figures = {
        "backward HBM traffic": sums(sites, "backward_hbm_bytes"),
        "memory saved for backward": sums(sites, "saved_bytes"),
    }
    return [f"{label}: {_traffic(*pair)}" for label, pair in figures.items() if any(pair)]


def _traffic(before: int, after: int) -> str:
    saving = f" ({before / after:.1f}x less)" if 0 < after < before else ""
    return f"{in_bytes(before)} -> {in_bytes(after)}{saving}"
