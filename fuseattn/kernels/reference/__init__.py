"""Attention with torch operators, in blocks. It runs on any device."""
