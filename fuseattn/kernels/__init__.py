"""From a spec to a running kernel. This package never sees FX, and only `blockwise` loads without Triton."""
