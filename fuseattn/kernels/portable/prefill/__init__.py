"""Tiled prefill."""
