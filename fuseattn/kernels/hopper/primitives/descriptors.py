"""Gluon's host-side TMA descriptors, from those of a launch plan."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...launch_plan import Descriptor
from .gluon import TensorDescriptor, gl


def described(binding: Descriptor, base: Tensor) -> Any:
    tensor, block = binding.tensor, list(binding.block)
    if binding.swizzled:
        element = getattr(gl, str(tensor.dtype).removeprefix("torch.").replace("_e4m3fn", "e4nv"))
        layout = gl.NVMMASharedLayout.get_default_for(block, element)
    else:
        layout = gl.NVMMASharedLayout(0, 8 * tensor.dtype.itemsize, len(block))
    return TensorDescriptor(base, list(tensor.shape), list(tensor.strides), block, layout)
