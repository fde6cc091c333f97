"""Prefill whose matmuls take FP8."""
