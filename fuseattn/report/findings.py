"""Joins what the pass learned of a site with its public description."""

from __future__ import annotations

from dataclasses import dataclass

from ..passes.findings import Declined, Fusion, Outcome
from .placement import runs_as
from .sites import Site


@dataclass(frozen=True)
class Finding:
    site: Site
    fusion: Fusion | None = None  # None if the site is declined
    is_excluded: bool = False  # by the user's own option


def finding_of(outcome: Outcome) -> Finding:
    """Without the details, which `details.detailed` adds."""
    if isinstance(outcome, Declined):
        site = Site(
            fused=False,
            variant=None,
            reason=outcome.reason,
            hint=outcome.hint,
            module=outcome.location.module,
            source=outcome.location.source,
            hbm_bytes_before=outcome.eager_bytes,
            hbm_bytes_after=outcome.eager_bytes,
        )
        return Finding(site, is_excluded=outcome.is_excluded)
    site = Site(
        fused=True,
        variant=outcome.estimate.variant,
        reason=None,
        hint=None,
        module=outcome.location.module,
        source=outcome.location.source,
        hbm_bytes_before=outcome.savings.eager_bytes,
        hbm_bytes_after=outcome.savings.fused_bytes,
        absorbed=outcome.savings.absorbed,
        absorbed_bytes=outcome.savings.absorbed_bytes,
        runs_as=runs_as(outcome),
    )
    return Finding(site, outcome)
