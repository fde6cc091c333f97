"""Spares repeated launches the cost of Triton's dispatch."""

from __future__ import annotations

from typing import Any

from .devices import INTERPRETING


class Varying(int):
    """A 32-bit argument that a kernel must not be specialised on. `do_not_specialize` does not reach into tuples."""


def _unspecialised(arg: Any) -> Any:
    if type(arg) is tuple:
        return tuple(map(_unspecialised, arg))
    return 3 if type(arg) is Varying else arg  # neither one nor a multiple of 16


class Launcher:
    """Launches a kernel through Triton's dispatch the first time, and directly after that."""

    def __init__(self, kernel: Any, programs: int, columns: int = 1, varies: bool = False, **options: Any) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, columns, 1), options
        self._compiled: Any = None
        self._varies = varies and not INTERPRETING

    def __call__(self, *args: Any) -> None:
        if self._compiled is None and self._varies:
            self._compiled = self._kernel.run(*_unspecialised(args), grid=self._grid, warmup=True, **self._options)
        if self._compiled is None:
            self._compiled = self._kernel[self._grid](*args, **self._options)  # None in the interpreter
        else:
            self._compiled[self._grid](*args)
