"""Checks, at each call, of what a fused graph took for granted. A pickled copy from `fuse` names these functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .torch_private.operators import assert_metadata
from .torch_private.tensors import local_tensor, storage_keys

_REMEDY = "call fuse again as the module will be used"
# By the type of a device whose library is too costly to import for nothing: what defines the operators there.
DEFINE_OPERATORS: dict[str, Callable[[], None]] = {}


def overlapping(tensors: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """The first of the pairs whose two tensors may have an element in common."""
    storages = storage_keys(tensors)
    if len(set(storages)) == len(storages):
        return None
    for left, right in pairs:
        if storages[left] == storages[right]:
            one, other = _byte_range(tensors[left]), _byte_range(tensors[right])
            if max(one.start, other.start) < min(one.stop, other.stop):
                return left, right
    return None


def _byte_range(tensor: Tensor) -> slice:
    tensor = local_tensor(tensor)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return slice(start, start + reach * tensor.element_size() if tensor.numel() else start)


@fx.has_side_effect
@torch.compiler.allow_in_graph  # Dynamo cannot trace a storage
def check_apart(tensors: Sequence[Tensor], names: Sequence[str], pairs: Sequence[tuple[int, int]]) -> None:
    if pair := overlapping(tensors, pairs):
        read, written = (names[n] for n in pair)
        raise ValueError(
            f"{read} shares memory with {written}, which is written to before the fused attention reads {read}. "
            f"The examples did not: pass a clone, or {_REMEDY}"
        )


@fx.has_side_effect
def check_constant(given: Any, name: str, example: Any) -> None:
    if type(given) is not type(example) or (given != example and example == example):
        shown = "a tensor" if isinstance(given, Tensor) else repr(given)
        raise ValueError(f"{name} is {shown}, but the module was fused for {example!r}: {_REMEDY}")


@fx.has_side_effect
def check_tensor(
    given: Any,
    name: str,
    dtype: torch.dtype,
    shape: Sequence[int | None],
    device: torch.device | None = None,
    constant: bool = False,
) -> None:
    """A size of None is dynamic, and a device of None is any. A `constant` tensor must not need a gradient."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is a {type(given).__name__}, but the module was fused for a tensor: {_REMEDY}")
    if define := DEFINE_OPERATORS.get(given.device.type):
        define()
    # torchax puts whatever the graph makes on its own device, and by default holds int64 in 32 bits.
    in_jax = given.device.type == "jax"
    if given.dtype != dtype and not (in_jax and (given.dtype, dtype) == (torch.int32, torch.int64)):
        raise TypeError(f"{name} is {given.dtype}, but the module was fused for {dtype}: {_REMEDY}")
    if given.dim() != len(shape) or any(n is not None and n != m for n, m in zip(shape, given.shape, strict=True)):
        wanted = ["dynamic" if n is None else n for n in shape]
        raise ValueError(f"{name} has shape {list(given.shape)}, but the module was fused for {wanted}: {_REMEDY}")
    if device is not None and given.device != device and not in_jax:
        raise ValueError(f"{name} is on {given.device}, but the module was fused for {device}: {_REMEDY}")
    if constant and given.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but did not when the module was fused: {_REMEDY}")
    if torch.compiler.is_exporting():  # which keeps nothing of the lines above
        assert_metadata(given, dtype=dtype)


@fx.has_side_effect
def check_autocast(given: Tensor, dtype: torch.dtype | None) -> None:
    """On the tensor's device. A `dtype` of None stands for no autocast."""
    if (now := autocast_dtype(given.device)) != dtype:
        is_now, was = ("off" if setting is None else f"set to {setting}" for setting in (now, dtype))
        raise ValueError(f"autocast is {is_now}, but was {was} when the module was fused: {_REMEDY}")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@fx.has_side_effect
def check_mode(_: Tensor, module: nn.Module, name: str, training: bool) -> None:
    """The tensor makes a symbolic trace record the call, as when a pickle is loaded."""
    if module.training != training:
        now, was = ("training", "eval") if module.training else ("eval", "training")
        raise ValueError(f"{name} is in {now} mode, but its dropout was fused in {was} mode: {_REMEDY}")
