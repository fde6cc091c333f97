"""From a call to a `LaunchPlan`, and the kernels that plans name. Nothing here sees FX.

Families, their configurations and their plans load without Triton. Only the modules that hold device code import it.
"""
