"""The TPU families. They leave prologues, epilogues and the reads of a paged or quantised cache to XLA."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from ...cost.decisions import FEW_QUERIES
from ...cost.gpus import Gpu, Tpu
from ...cost.problem import Problem, ceil_div
from ..family import Family
from .config import LANES, SUBLANES, PallasConfig, estimate, round_up
from .plan import backward_plan, forward_plan

_PLANNED_SHARE = 0.85  # of VMEM. The rest is for inputs that a `Problem` does not count
_MOST_ROWS = 1024
_MOST_KEYS = {"prefill": 1024, "decode": 4096, "backward": 1024}


def candidates(variant: str, problem: Problem, tpu: Gpu) -> Iterator[PallasConfig]:
    assert isinstance(tpu, Tpu)
    if problem.on_queries or problem.on_keys or problem.on_values or problem.on_result:
        return
    packed = variant == "decode" and problem.queries <= FEW_QUERIES
    for rows, keys in itertools.product(
        _sides(round_up(problem.queries * (problem.group if packed else 1), SUBLANES), _MOST_ROWS, tpu),
        _sides(round_up(problem.keys, LANES), _MOST_KEYS[variant], tpu),
    ):
        # A core runs its steps in order, so splits serve only to occupy a chip's other core.
        most_splits = min(tpu.multiprocessors, ceil_div(problem.keys, keys)) if variant == "decode" else 1
        configs = (PallasConfig(variant, rows, keys, packed, splits) for splits in range(1, most_splits + 1))
        yield from (config for config in configs if config.vmem_bytes(problem) <= _PLANNED_SHARE * tpu.shared_bytes)


def _sides(whole: int, most: int, tpu: Tpu) -> list[int]:
    """Of a tile: multiples of the matrix unit, or else the whole axis."""
    multiples = (tpu.matrix_unit << n for n in range((most // tpu.matrix_unit).bit_length()))
    return sorted({min(side, whole) for side in multiples})


PALLAS = Family("pallas", "prefill", functools.partial(candidates, "prefill"), estimate, forward_plan)
PALLAS_DECODE = Family("pallas_decode", "decode", functools.partial(candidates, "decode"), estimate, forward_plan)
PALLAS_BACKWARD = Family("pallas", "backward", functools.partial(candidates, "backward"), estimate, backward_plan)
