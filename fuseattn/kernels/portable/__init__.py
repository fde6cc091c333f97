"""The families in plain Triton, for any GPU."""
