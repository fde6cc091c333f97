"""Spares repeated launches the cost of Triton's dispatch."""

from __future__ import annotations

from typing import Any


class Launcher:
    """Launches a kernel through Triton's dispatch the first time, and directly after that."""

    def __init__(self, kernel: Any, programs: int, columns: int = 1, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, columns, 1), options
        self._compiled: Any = None

    def __call__(self, *args: Any) -> None:
        if self._compiled is None:
            self._compiled = self._kernel[self._grid](*args, **self._options)  # None in the interpreter
        else:
            self._compiled[self._grid](*args)
