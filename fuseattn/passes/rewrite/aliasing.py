"""What a fused graph assumes of its inputs' memory.

The fused operator reads all its inputs at the end of the site, so a read can move past a write. If the two share a
storage in the example, the trace sees that. But distinct inputs may alias at a later call, which torch does not guard.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from ..trace.values import Source, Trace, Value


@dataclass(frozen=True)
class Hazards:
    """The tensors that must not overlap for the fused graph to compute what the original does."""

    sources: tuple[Source, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()  # among the sources: one that is read late, and one written meanwhile


def note_late_reads(trace: Trace, readers: Iterable[Value], until: int) -> None:
    """The `readers` are no longer computed at their own steps, but as late as step `until`."""
    for reader in (reader for reader in readers if not reader.is_view):
        for memory in (value.memory for value in reader.inputs if value.memory.sources):
            # One span for all sites, since a later one may share the schedule of an earlier one.
            span = trace.late_reads.get(memory, range(reader.step.number, until + 1))
            trace.late_reads[memory] = range(min(span.start, reader.step.number), max(span.stop, until + 1))


def hazards_of(trace: Trace) -> Hazards:
    written = dict.fromkeys(value.memory for value in trace.values if value.memory.sources and value.memory.writes)
    pairs = [
        pair
        for read, span in trace.late_reads.items()
        for other in written
        if other is not read and any(write.step.number in span for write in other.writes)
        for pair in itertools.product(read.sources, other.sources)
    ]
    positions = {source: n for n, source in enumerate(dict.fromkeys(itertools.chain(*pairs)))}
    return Hazards(tuple(positions), tuple((positions[read], positions[other]) for read, other in pairs))
