"""The operators on JAX arrays, and their definitions in torchax. Only `enable_tpu` imports these modules."""
