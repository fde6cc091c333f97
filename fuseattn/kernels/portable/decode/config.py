"""A configuration of the decode kernel, and the ways to divide the keys among its programs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ....cost.gpus import Gpu
from ....cost.limits import fits_schedule, fits_shared_memory
from ....cost.problem import Problem, ceil_div
from ....cost.roofline import Execution
from ..prefill.config import PortableConfig

MAX_SPLITS = 128
_MOST_SEQUENCES, _LEAST_KEYS = 2048, 512  # in a batch, and for each program, for which stream-K repays its search


@dataclass(frozen=True)
class DecodeConfig(PortableConfig):
    packed: int = 1  # query heads in one tile
    splits: int = 1  # of each sequence's keys
    stream_k: int = 0  # if any, the sequences have no `splits` of their own, but so many programs among them

    def fits(self, problem: Problem, gpu: Gpu) -> bool:
        fits_tile = fits_schedule(problem, self.rows, self.keys, self.packed)
        return fits_tile and fits_shared_memory(self.shared_bytes(problem), gpu)

    def execution(self, problem: Problem, gpu: Gpu) -> Execution:
        unsplit = super().execution(problem, gpu)
        return replace(unsplit, variant="decode", packed=self.packed, splits=self.splits, stream_k=self.stream_k > 0)


_Config = TypeVar("_Config", bound=DecodeConfig)


def with_splits(config: _Config, problem: Problem, gpu: Gpu, resident: int) -> Iterator[_Config]:
    """Unsplit, and split so as to fill up to four waves. Stream-K has `resident` programs on each multiprocessor."""
    programs = problem.heads * (problem.group // config.packed) * ceil_div(config.packed * problem.queries, config.rows)
    most = min(MAX_SPLITS, ceil_div(problem.keys, config.keys))
    counts = {1, *(waves * gpu.multiprocessors // programs for waves in (1, 2, 3, 4))}
    for splits in sorted({max(1, min(count, most)) for count in counts}):
        yield replace(
            config, splits=splits, stream_k=_stream_k(splits, programs, problem, gpu.multiprocessors * resident)
        )


def _stream_k(splits: int, programs: int, problem: Problem, wave: int) -> int:
    """As many programs as the splits would take, or one wave of them where that fills the GPU."""
    batch = problem.unequal_sequences
    if not 1 < batch <= _MOST_SEQUENCES or problem.keys < _LEAST_KEYS * splits:
        return 0
    one_wave = wave // (programs // batch)
    return min(one_wave, batch * splits) if one_wave >= 8 else batch * splits
