"""What a forward kernel's configuration must fit."""

from __future__ import annotations

from .gpus import Gpu
from .problem import Problem

RESERVED_BYTES = 2048  # of shared memory, for barriers, alignment and reductions
_DRIVER_BYTES = 1024  # that the driver takes for each program


def fits_shared_memory(shared_bytes: int, gpu: Gpu, resident: int = 1) -> bool:
    """Whether so many programs of this size can share a multiprocessor."""
    return (shared_bytes + _DRIVER_BYTES) * resident <= gpu.shared_bytes + _DRIVER_BYTES


def fits_schedule(problem: Problem, rows: int, keys: int, packed: int = 1) -> bool:
    """Whether each tile of scores lies within one tile of the problem's schedule, if it has one."""
    if problem.schedule_tile is None:
        return True
    scheduled_rows, scheduled_keys = problem.schedule_tile
    fits_rows = problem.queries <= scheduled_rows or (packed == 1 and scheduled_rows % rows == 0)
    return fits_rows and scheduled_keys % keys == 0
