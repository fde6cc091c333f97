"""Finds attention in an FX graph and replaces it with the operator. This package never imports `kernels`."""
