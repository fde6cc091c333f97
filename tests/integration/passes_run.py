"""Counts the fused passes that really run. A profile would also show the calls that a compile traces."""

import collections
import contextlib

from dispatchers import after_each
from fuseattn.kernels.backward.call import Backward
from fuseattn.kernels.call import Call


@contextlib.contextmanager
def passes_run():
    """Yields the counts of "forward" and "backward"."""
    counts = collections.Counter()
    with (
        after_each(Call, lambda _: counts.update(["forward"])),
        after_each(Backward, lambda _: counts.update(["backward"])),
    ):
        yield counts
