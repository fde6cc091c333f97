"""Reads the order of shared-memory accesses, fences and barriers off a kernel's PTX."""

import re
from pathlib import Path
from typing import NamedTuple

_KINDS = {
    "signal": r"mbarrier\.arrive\.shared",  # with `expect_tx` it is the loader's, and TMA completes it
    "arrival of a warp": r"mbarrier\.arrive\.release",
    "bulk store": r"cp\.(reduce\.)?async\.bulk\.tensor\.\dd\.global",
    "fence": r"fence\.proxy\.async",
    "barrier": r"bar(rier)?(\.warp)?\.sync",
    "access": r"(ld|st)(\.shared|matrix)|cp\.async\.c[ag]",
}


class Event(NamedTuple):
    kind: str
    origins: list[tuple[str, int]]  # the file and line of its source, and then of each call that led there

    def passes_through(self, function):
        return any(lies_in(origin, function) for origin in self.origins)


def lies_in(origin, function):
    file, line = origin
    lines = range(function.starting_line_number, function.starting_line_number + len(function.raw_src))
    return file == Path(function.fn.__code__.co_filename).name and line in lines


def events(ptx):
    """In the order of the text."""
    found, origins, by_place = [], [], {}
    for line in ptx.splitlines():
        if loc := re.match(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?", line):
            # Triton 3.6 lists the callers in the comment. Later ones name the place of an earlier directive.
            origins = [(file, int(number)) for file, number in re.findall(r"(\w+\.py):(\d+)", line)]
            origins = by_place[loc[1]] = origins + by_place.get(loc[2], [])
        found += [Event(kind, origins) for kind, pattern in _KINDS.items() if re.search(pattern, line.split("//")[0])]
    return found


def hand_overs(events):
    """Each signal and bulk store, and whether all threads have fenced their accesses, and then met, by that time."""
    fenced = met = False
    for event in events:
        if event.kind == "access":
            fenced = met = False
        elif event.kind == "fence":
            fenced = True
        elif event.kind == "barrier":
            met = fenced
        elif event.kind != "arrival of a warp":
            yield event, met
