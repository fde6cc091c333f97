"""The gradients, in plain Triton."""
