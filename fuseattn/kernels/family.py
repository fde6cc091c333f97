"""The interface of a kernel family. `runtime/families.py` lists them, and nothing outside a family tests its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..cost.gpus import Gpu
from ..cost.problem import Problem
from ..cost.roofline import Estimate
from .launch_plan import LaunchPlan

Config = TypeVar("Config")  # a frozen dataclass of the family's own


@dataclass(frozen=True)
class Family(Generic[Config]):
    name: str  # a backward family has the name of its forward one
    variant: str  # "prefill" or "decode" for a `Call`, and "backward" for a `Backward`
    # The configurations that can run a problem on a GPU: none, for a problem that the family does not take.
    candidates: Callable[[Problem, Gpu], Iterable[Config]] = field(repr=False)
    estimate: Callable[[Config, Problem, Gpu], Estimate] = field(repr=False)
    # The plan may depend on nothing of the call but what its `cache_key` holds.
    launch_plan: Callable[[Config, Any, Gpu], LaunchPlan] = field(repr=False)
    is_last_resort: bool = field(default=False, repr=False)  # if so, it ranks behind others, whatever its estimate
    # The capabilities of GPUs that run it only where it is forced, as a stand-in for those that it is written for.
    stand_ins: tuple[tuple[int, int], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Plan:
    """One way to run a problem."""

    family: Family[Any]
    config: Any
    estimate: Estimate = field(repr=False, compare=False)

    def launch_plan(self, call: Any, gpu: Gpu) -> LaunchPlan:
        return self.family.launch_plan(self.config, call, gpu)
