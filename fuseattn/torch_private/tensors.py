"""What a tensor wraps, and which storage it has."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
is_subclass = is_traceable_wrapper_subclass


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def local_tensor(tensor: Tensor) -> Tensor:
    """What a DTensor holds on this rank, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_replica_of(tensor: Tensor, local: Tensor) -> bool:
    """Whether it is a DTensor that has that plain one as its whole on every rank."""
    wraps = tensor is not local and local_tensor(tensor) is local
    return wraps and all(placement.is_replicate() for placement in tensor.placements)  # type: ignore[attr-defined]


def is_unknown_subclass(tensor: Tensor) -> bool:
    """Whether it wraps other tensors, and not as a DTensor does."""
    return is_subclass(tensor) and local_tensor(tensor) is tensor


def storage_key(tensor: Tensor) -> int:
    tensor = local_tensor(tensor)
    has_storage = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_storage else id(tensor)


def storage_keys(tensors: Sequence[Tensor]) -> list[int]:
    """Equal for tensors that share a storage. It runs at every call, so plain tensors take a short way."""
    if _PLAIN_TYPES.issuperset(map(type, tensors)):
        with contextlib.suppress(NotImplementedError):  # a sparse tensor has no storage
            storages = [tensor.untyped_storage() for tensor in tensors]  # torch keeps one object for each
            return list(map(id, storages))
    return list(map(storage_key, tensors))


def sdpa_has_a_ring(tensor: Tensor) -> bool:
    """Whether torch's context parallelism has replaced SDPA for the type of this DTensor."""
    handlers = type(tensor)._op_dispatcher._custom_op_handlers  # type: ignore[attr-defined]
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers


@contextlib.contextmanager
def forgetting_meshes() -> Iterator[None]:
    """DTensor caches its results' placements with their mesh, and would give a copy of one to later results."""
    try:
        yield
    finally:
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            _clear_sharding_prop_cache()
