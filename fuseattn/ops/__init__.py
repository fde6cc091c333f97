"""The operators that stand for fused sites in a graph. Importing this registers them."""

from . import attention, core, flops, readouts, relative_shift, sharded, tangents, trainable

__all__ = ["attention", "core", "flops", "readouts", "relative_shift", "sharded", "tangents", "trainable"]
