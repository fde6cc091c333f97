"""Results go to stdout; progress, warnings and whatever a target prints go to stderr."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from ..report.words import WIDTH, printable

_RULED = box.Box("    \n    \n -- \n    \n -- \n -- \n    \n    \n", ascii=True)


def _console(stream: TextIO) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    console = Console(file=stream, color_system=colours, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDTH) if stream.isatty() else WIDTH
    return console


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style, overflow="fold")


def table(headings: Sequence[str], words: int = 1) -> Table:
    """The first columns hold `words`, and the rest numbers. Only the first column gives way when space is short."""
    columns = (
        Column(heading, justify="left" if n < words else "right", overflow="fold", no_wrap=n > 0)
        for n, heading in enumerate(headings)
    )
    return Table(*columns, box=_RULED, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))


def show(parts: Iterable[RenderableType]) -> None:
    console = _console(sys.stdout)
    with console.capture() as captured:
        for part in parts:
            for segments in console.render_lines(part, pad=False):
                line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                line.rstrip()
                console.print(line, soft_wrap=True)
    write(captured.get())


def write(result: str) -> None:
    """A reader that leaves early, as `head` does, must not turn the exit status into that of a failed check."""
    try:
        print(result, end="", flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class Steps:
    """A spinner on a terminal. Elsewhere, a line for each numbered step."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total = progress, total
        self._task = progress.add_task("", total=None)
        self._begun = 0

    def note(self, activity: str) -> None:
        """Only on a terminal, so that in a log bad input is the only line."""
        self._progress.update(self._task, description=activity, refresh=True)

    def begin(self, step: str) -> None:
        self._begun += 1
        self.note(line := f"[{self._begun}/{self._total}] {step}")
        if self._progress.disable:
            print(line, file=sys.stderr)


@contextlib.contextmanager
def working(steps: int = 0) -> Iterator[Steps]:
    console = _console(sys.stderr)
    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    hidden = not (sys.stderr.isatty() and console.is_interactive)
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=hidden)
    with contextlib.redirect_stdout(sys.stderr), progress:
        yield Steps(progress, steps)
