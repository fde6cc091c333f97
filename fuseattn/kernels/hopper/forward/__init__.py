"""Warp-specialised prefill."""
