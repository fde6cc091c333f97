"""Sites folded into the rows of a table."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ..passes.findings import Fusion
from ..report.findings import Finding
from ..report.sites import Site, folded, shared_name


@dataclass(frozen=True)
class Row:
    """Identical layers."""

    positions: list[int]  # among all sites
    sites: list[Site]
    fusion: Fusion | None  # of the first

    @property
    def site(self) -> Site:
        return self.sites[0]

    @property
    def name(self) -> str:
        return shared_name(self.sites)

    @property
    def label(self) -> str:
        """Outside any module, only the line tells sites apart."""
        return self.name if self.site.module or not self.site.source else PurePath(self.site.source).name

    @property
    def trains(self) -> bool:
        return self.site.saved_bytes_after is not None

    @property
    def at_most(self) -> str:
        return "<= " * self.site.masked_by_data

    @property
    def at_least(self) -> str:
        return ">= " * self.site.masked_by_data

    def mean(self, field: str) -> float:
        return statistics.fmean(getattr(site, field) or 0 for site in self.sites)

    def intensity(self, when: str) -> float:
        return self.mean(f"flops_{when}") / self.mean(f"hbm_bytes_{when}")


def rows_of(findings: Sequence[Finding]) -> list[Row]:
    sites = [finding.site for finding in findings]
    return [Row(row, [sites[n] for n in row], findings[row[0]].fusion) for row in folded(sites)]
