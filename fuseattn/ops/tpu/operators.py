"""Defines for torchax the operators that the pass puts into a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax
from jax import Array, lax
from torchax.interop import jax_view, torch_view
from torchax.ops.mappings import t2j_dtype

from ...ir.text import parse_policy, parse_spec
from ...kernels.pallas.device.forward import DTYPES
from ...torch_private.operators import assert_async
from . import sites
from .passes import Arrays, Site

_fuseattn, _aten = torch.ops.fuseattn, torch.ops.aten


def _site(text: str, scalars: Sequence[int]) -> Site:
    """The backward pass keeps a float32 result, and so needs no residual."""
    return Site(replace(parse_spec(text), residual=False), parse_policy(text), tuple(scalars))


def _attend(
    run: Callable[[Site, Arrays], tuple[Array, Array]],
    q: Any,
    k: Any,
    v: Any,
    tensors: Sequence[Any],
    scalars: Sequence[int],
    spec: str,
    *_: object,
    **__: object,
) -> Any:
    """The other arguments concern a GPU's schedule, and writes to the result, which JAX never makes."""
    site = _site(spec, scalars)
    # An operand that the spec computes gives only its shape and type, and may be on any device.
    given = (
        jnp.empty(x.shape, t2j_dtype(x.dtype)) if row else jax_view(x)
        for x, row in zip((q, k, v), site.spec.operands, strict=True)
    )
    arrays = Arrays._make((*given, jax_view(list(tensors))))
    if not q.dim() == k.dim() == v.dim() == 5:
        raise ValueError("fuseattn::attention takes operands shaped (batch, head, group, length, feature)")
    if not 0 < k.shape[3] == v.shape[3] or q.shape[4] != k.shape[4] + v.shape[4] * site.spec.latent:
        raise ValueError(f"fuseattn::attention cannot pair queries {q.shape} with keys {k.shape} and values {v.shape}")
    if 0 in (*q.shape[:4], v.shape[4]):
        out = jnp.zeros((*q.shape[:4], v.shape[4]), DTYPES[site.spec.dtype])
        return torch_view((out, jnp.zeros((*q.shape[:4], len(site.spec.row_outputs)), jnp.float32)))
    return torch_view(run(site, arrays))


def _weight_sums(q: Any, k: Any, tensors: Sequence[Any], scalars: Sequence[int], spec: str, axis: int, _: Any) -> Any:
    return torch_view(sites.weight_sums(_site(spec, scalars), jax_view(Arrays(q, k, k, list(tensors))), axis))


def _weights(q: Any, k: Any, tensors: Sequence[Any], scalars: Sequence[int], spec: str) -> Any:
    return torch_view(sites.weights(_site(spec, scalars), jax_view(Arrays(q, k, k, list(tensors)))))


def _declined(what: str, *_: object, **__: object) -> None:
    raise NotImplementedError(f"fuseattn's TPU back end does not take {what}")


def _assert(condition: Any, message: str) -> None:
    """Under `jax.jit` there is no value to check, and an index that is out of range is clamped, as JAX's own are."""
    if not isinstance(holds := jax_view(condition), jax.core.Tracer) and not holds:
        raise RuntimeError(message)


def _randint(low: int, high: int, size: Sequence[int], **options: Any) -> Any:
    """Dropout draws from all of int32, whose upper limit JAX cannot hold."""
    if (low, high) != (-(2**31), 2**31):
        return torchax.default_env().dispatch(_aten.randint, (), (low, high, size), options)
    bits = jax.random.bits(torchax.default_env().get_and_rotate_prng_key(), size, jnp.uint32)
    return torch_view(lax.bitcast_convert_type(bits, jnp.int32).astype(int))


_DECOMPOSED = "a fused program that was decomposed: run the module that fuse returned"
DEFINITIONS: dict[Any, Callable[..., Any]] = {
    _fuseattn.attention.default: functools.partial(_attend, sites.attention),
    _fuseattn.trainable_attention.default: functools.partial(_attend, sites.trainable_attention),
    _fuseattn.weight_sums.default: _weight_sums,
    _fuseattn.weights.default: _weights,
    _fuseattn.copy.default: lambda x: torch_view(jax_view(x)),
    _fuseattn.tile_schedule.default: lambda *_: None,  # each kernel lists tiles of its own size
    _fuseattn.sharded_attention.default: functools.partial(_declined, "keys that are sharded along the sequence"),
    _fuseattn.attention_forward.default: functools.partial(_declined, _DECOMPOSED),
    # The pass emits these too. torchax lacks the first, and its own `aten.detach` lets gradients through.
    assert_async: _assert,
    _aten.randint.low: _randint,
    _aten.detach.default: lambda x: torch_view(lax.stop_gradient(jax_view(x))),
}
