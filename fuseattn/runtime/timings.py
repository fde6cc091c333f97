"""Times launches on a real call, and keeps each winner in Triton's cache directory."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..cost.gpus import Gpu
from ..cost.problem import Problem, power_of_two
from ..ir.text import spec_text
from ..kernels.call import Call
from ..version import source_hash
from .executor import Launch


def has_clock(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """Nothing may wait for the GPU then."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def seconds(launch: Launch, call: object) -> float:
    """On the GPU, from an empty L2 cache."""
    from triton.testing import do_bench

    return do_bench(lambda: launch(call), warmup=5, rep=25, return_mode="median") / 1e3


class Record:
    """Some text about a site on a GPU, for these versions of fuseattn, torch and Triton."""

    def __init__(self, subject: str, call: Call, problem: Problem, gpu: Gpu) -> None:
        import triton
        from triton.runtime.cache import get_cache_manager

        self._cache = get_cache_manager(source_hash(f"{torch.__version__} {triton.__version__}"))
        text = spec_text(replace(call.spec, passes_tangents=False), call.policy)  # no kernel depends on that
        site = subject, text, call.dtype, _rounded(problem), gpu
        self._name = f"fuseattn-{source_hash(repr(site))}.txt"

    def read(self) -> str | None:
        if not (path := self._cache.get_file(self._name)):
            return None
        with open(path, errors="replace") as file:
            return file.read()

    def write(self, text: str) -> None:
        self._cache.put(text, self._name, binary=False)


def _rounded(problem: Problem) -> Problem:
    """So that a cache which grows by a token at a time, or a batch by a sequence, is not timed at every step."""
    sizes = {
        name: power_of_two(getattr(problem, name), 1) for name in ("heads", "queries", "keys", "unequal_sequences")
    }
    return replace(problem, density=round(problem.density, 1), **sizes)  # type: ignore[arg-type]
