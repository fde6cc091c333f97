"""What the pass learned of each site. The report turns these facts into a `Site`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..cost.roofline import Estimate
from .match.result import Attention, Match
from .rewrite.splice import Choice
from .traffic.traffic import Traffic


@dataclass(frozen=True)
class Location:
    module: str  # its name in `named_modules()`; empty for the model itself or a plain function
    source: str | None  # "file:line"


@dataclass(frozen=True)
class Savings:
    """HBM traffic of the forward pass."""

    eager_bytes: int
    fused_bytes: int
    absorbed: tuple[str, ...]  # the ATen operators of the prologue and the epilogue
    absorbed_bytes: int  # their part of `eager_bytes`


@dataclass(frozen=True)
class Fusion:
    location: Location
    savings: Savings
    match: Match
    attention: Attention
    gpu: Gpu
    problem: Problem
    choice: Choice
    estimate: Estimate
    traffic: Traffic
    emitted: tuple[fx.Node, ...]  # some may have been erased since
    is_left_to_torch: bool  # whether a real compile keeps torch's own attention, as its device has no kernels of ours


@dataclass(frozen=True)
class Declined:
    location: Location
    reason: str
    hint: str | None
    eager_bytes: int = 0  # zero where it is not known
    is_excluded: bool = False  # by the user's own option


Outcome = Fusion | Declined
