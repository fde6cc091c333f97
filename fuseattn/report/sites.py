"""The report and its text."""

from __future__ import annotations

import itertools
import re
import textwrap
from dataclasses import dataclass, replace
from pathlib import PurePath

_WIDTH = 80


@dataclass(frozen=True)
class Site:
    """One attention: a softmax between two matmuls."""

    fused: bool
    variant: str | None  # "prefill" or "decode"; None if declined
    reason: str | None  # why it was declined; None if fused
    hint: str | None  # what would make it fuse, where something would
    module: str  # its name in `named_modules()`; empty for the model itself or a plain function
    source: str | None  # "file:line"
    hbm_bytes_before: int  # eager's traffic, operator by operator
    hbm_bytes_after: int

    def __str__(self) -> str:
        place = " at ".join(filter(None, (self.module, self.source)))
        if self.fused:
            outcome = f"fused as {self.variant}, HBM traffic {_traffic(self.hbm_bytes_before, self.hbm_bytes_after)}"
        else:
            outcome = f"declined: {self.reason}" + (f" (hint: {self.hint})" if self.hint else "")
        return _printable(f"{place}: {outcome}" if place else outcome)


@dataclass(frozen=True)
class Report:
    """Every attention that a call executes, in order."""

    sites: list[Site]

    def __str__(self) -> str:
        if not self.sites:
            return "fuseattn found no attention."
        fused = sum(site.fused for site in self.sites)
        before, after = (sum(getattr(site, f"hbm_bytes_{when}") for site in self.sites) for when in ("before", "after"))
        lines = [f"fuseattn fused {fused} of {len(self.sites)} attention site{'s' * (len(self.sites) > 1)}."]
        alike: dict[Site, list[Site]] = {}
        for site in self.sites:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", site.module)
            alike.setdefault(replace(site, module=pattern, hbm_bytes_before=0, hbm_bytes_after=0), []).append(site)
        lines += itertools.chain.from_iterable(_entry(key.module, sites) for key, sites in alike.items())
        return "\n".join([*lines, "", f"HBM traffic, eager operator by operator -> now: {_traffic(before, after)}"])


def _entry(pattern: str, sites: list[Site]) -> list[str]:
    """Sites that differ only in their layer's number share an entry."""
    site = sites[0]
    name = (pattern if len(sites) > 1 else site.module) or "(top level)"
    details = [] if site.source is None else [f"at {PurePath(site.source).name}"]
    if site.fused:
        before, after = sum(s.hbm_bytes_before for s in sites), sum(s.hbm_bytes_after for s in sites)
        details.append(f"fused as {site.variant}: {_traffic(before, after)}")
    else:
        details += [f"declined: {site.reason}", *([f"hint: {site.hint}"] if site.hint else [])]
    heading = textwrap.fill(_printable(name) + (f" ({len(sites)} sites)" if len(sites) > 1 else ""), _WIDTH)
    return [
        "",
        heading,
        *(textwrap.fill(_printable(d), _WIDTH, initial_indent="  ", subsequent_indent="    ") for d in details),
    ]


def _printable(text: str) -> str:
    """A name may hold escape codes, which must not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _traffic(before: int, after: int) -> str:
    return f"{_bytes(before)} -> {_bytes(after)}" + (f" ({before / after:.1f}x less)" if 0 < after < before else "")


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
