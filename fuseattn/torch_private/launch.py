"""What a launch asks of torch at every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_guards: Any = torch._C._dynamo.guards
# As Inductor's wrappers call them: `(tensor, shape, strides, further offset)` and `(shape, strides, dtype)`.
reinterpret: Callable[..., Tensor] = _guards._reinterpret_tensor
empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu


def numerical_settings() -> tuple[Any, ...]:
    """What a plan may depend on, by calls that cost less than the public ones."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul"), torch._C._get_deterministic_algorithms()


def cuda_calls() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., Tensor]]:
    """The current device, a device's current stream, and `empty_strided(shape, strides, dtype)` on the current one."""
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, _guards._empty_strided_cuda


def operators_are_observed() -> bool:
    """By a profiler, or by a dispatch mode."""
    return torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0
