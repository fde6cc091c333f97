"""Plans a backward call and runs it."""

from . import blockwise
from .call import Backward


def run_backward(call: Backward) -> None:
    blockwise.run(call)
