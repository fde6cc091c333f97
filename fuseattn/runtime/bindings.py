"""The values of a plan's bindings, as torch and Triton take them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..kernels.codegen.contract import Source
from ..kernels.common.signature import plain
from ..kernels.launch_plan import (
    Buffer,
    Constants,
    Descriptor,
    Given,
    Number,
    PlainDescriptor,
    Stride,
    Unspecialised,
    View,
    WholeCall,
)

WHOLE_CALL = "call"
_ARBITRARY = 3  # neither one nor a multiple of 16


def value_of(binding: Any, named: Mapping[str, Any], to_build: bool = False) -> Any:
    """`named` holds a call's `bindings`, its buffers and the call itself.

    A kernel is built for an arbitrary value of what is `Unspecialised`. Triton's own way does not reach into tuples.
    """
    match binding:
        case int() | None:
            return binding
        case tuple():
            return tuple(value_of(part, named, to_build) for part in plain(binding))
        case Given() | Buffer() | Number():
            return named[binding.name]
        case View():
            return viewed(named[binding.base.name], binding)
        case Stride():
            return named[binding.tensor.name].stride(binding.axis)
        case Unspecialised():
            return _ARBITRARY if to_build else value_of(binding.value, named)
        case WholeCall():
            return named[WHOLE_CALL]
        case PlainDescriptor(tensor=tensor, block=block):
            from triton.tools.tensor_descriptor import TensorDescriptor

            return TensorDescriptor(value_of(tensor, named), [*tensor.shape], [*tensor.strides], [*block])
        case Descriptor():
            from ..kernels.hopper.primitives.descriptors import described

            return described(binding, value_of(binding.tensor, named))
        case Constants() | Source():
            from ..kernels.codegen import generated

            return generated.jitted(binding) if isinstance(binding, Source) else generated.constants(binding.fields)
    return binding


def viewed(base: Tensor, view: View) -> Tensor:
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset).view(view.dtype)
