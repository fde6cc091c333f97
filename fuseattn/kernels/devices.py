"""Which device runs kernels, and what the cost model knows of it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib.util
import os
from collections.abc import Iterator

import torch

from ..cost.gpus import DEFAULT_GPU, DEFAULT_TPU, GPUS, TPUS, DeviceProperties, Gpu, identify


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


INTERPRETING = _is_on("TRITON_INTERPRET")  # Triton too reads this once, as it is imported
_kernels_allowed = contextvars.ContextVar("kernels_allowed", default=True)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    token = _kernels_allowed.set(False)
    try:
        yield
    finally:
        _kernels_allowed.reset(token)


def kernels_are_allowed() -> bool:
    return _kernels_allowed.get()


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on this device go to Triton. Others go to `reference/`."""
    if not has_triton():
        return False
    if device.type == "cuda":
        return torch.version.hip is None and gpu_of(device).capability >= (8, 0)
    return device.type == "cpu" and INTERPRETING


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "jax":  # torchax's
        return _tpu_at_hand()
    if device.type != "cuda" or not torch.cuda.is_available():
        return DEFAULT_GPU
    found = torch.cuda.get_device_properties(device)
    # Two transfers a clock, which is given in kHz, over a bus whose width is given in bits.
    bandwidth = 2e3 * getattr(found, "memory_clock_rate", 0) * getattr(found, "memory_bus_width", 0) / 8
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 48 * 1024)
    capability = (found.major, found.minor)
    if capability == (9, 0) and _is_on("DISABLE_MMA_V3"):  # Triton then multiplies as on Ampere
        capability, shared_bytes = GPUS["A100"].capability, GPUS["A100"].shared_bytes
    return identify(
        DeviceProperties(
            found.name, capability, found.multi_processor_count, found.L2_cache_size, shared_bytes, bandwidth
        )
    )


def _tpu_at_hand() -> Gpu:
    from jax.experimental.pallas import tpu as pltpu

    return TPUS.get(str(pltpu.get_tpu_info().chip_version), DEFAULT_TPU) if pltpu.is_tpu_device() else DEFAULT_TPU
