"""Launches for an AOTInductor package: planned and built ahead of time, and printed as C++."""
