"""Runs a call: picks a family and a configuration, and launches their plan."""
