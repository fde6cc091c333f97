"""The operators that stand for fused sites in a graph. Importing this registers them."""

from . import attention, core, flops, readouts, sharded, shifts, tangents, trainable

__all__ = ["attention", "core", "flops", "readouts", "sharded", "shifts", "tangents", "trainable"]
