"""Device functions and small kernels that several families use."""
