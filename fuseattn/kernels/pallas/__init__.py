"""The TPU back end. These modules plan and print Pallas without JAX, which only those in `device/` import."""
