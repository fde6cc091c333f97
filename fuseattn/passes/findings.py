"""What the pass learned of each site, for the report to put into words."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..cost.roofline import Estimate
from ..report.sites import Site
from .match import Attention, Match
from .splice import Choice
from .traffic import Traffic


@dataclass(frozen=True)
class Fusion:
    match: Match
    attention: Attention
    gpu: Gpu
    problem: Problem
    choice: Choice
    estimate: Estimate
    traffic: Traffic
    emitted: tuple[fx.Node, ...]  # some may have been erased since


@dataclass(frozen=True)
class Finding:
    site: Site
    fusion: Fusion | None = None  # None if the site is declined
