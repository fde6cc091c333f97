"""Zeroes the count of claimed items. A launch of our own costs the host less than torch's `zero_` does."""

import triton
import triton.language as tl


@triton.jit
def fuseattn_zero_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)
