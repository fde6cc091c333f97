"""Writes the part of a matmul that a relative shift reads."""
