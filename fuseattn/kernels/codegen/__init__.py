"""Prints a site's expressions as the Triton functions that a kernel's skeleton calls."""
