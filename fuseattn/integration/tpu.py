"""The way in to the TPU back end. Nothing imports JAX before this is called."""

from __future__ import annotations

import importlib.util


def enable_tpu() -> None:
    """Lets modules from `fuse` run under torchax, by Pallas kernels. A second call does nothing more.

    It defines fuseattn's operators in torchax's default environment, which starts JAX's runtime.
    """
    for name in ("jax", "torchax"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"the TPU back end needs {name}: pip install 'fuseattn[tpu]'", name=name)
    from ..ops.tpu.operators import define_in_torchax

    define_in_torchax()
