"""The operators as JAX functions. `jax.grad` differentiates them where autograd would their namesakes in `ops/`."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ...ir.analysis.shifts import differentiates_max
from ...ir.derivatives import derivative, learned_loads
from ...ir.dtypes import DType
from ...ir.expr import SCORE, Expr, const
from ...ir.readouts import summing, transposed
from ...ir.spec import SpecError
from ...ir.training import core, output_factor, over_ties
from ...ir.weights import as_computed
from ...kernels.pallas.device.backward import CoreResults
from ...kernels.pallas.device.blocks import dot_products
from ...kernels.pallas.device.evaluate import Scope
from ...kernels.pallas.device.forward import DTYPES
from ...kernels.pallas.tiling import Sizes
from . import passes
from .passes import Arrays, Site


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(site: Site, arrays: Arrays) -> tuple[Array, Array]:
    return passes.forward(site, arrays)


def _no_backward(*_: object) -> None:
    raise NotImplementedError(
        "this attention was fused for inference, so it has no gradients: fuse it with inputs that require them"
    )


attention.defvjp(lambda site, arrays: (passes.forward(site, arrays), None), _no_backward)


def trainable_attention(site: Site, arrays: Arrays) -> tuple[Array, Array]:
    spec = site.spec
    if any(spec.operands) or "feature" in spec.output.reads or spec.latent:
        raise SpecError("a site that trains takes plain operands, and absorbs no work on its result")
    k, v = (jnp.broadcast_to(x, (*arrays.q.shape[:2], *x.shape[2:])) for x in (arrays.k, arrays.v))
    arrays = arrays._replace(k=k, v=v)
    out, statistics = _core(replace(site, spec=replace(core(spec), dtype=DType.FLOAT32)), arrays)
    row_max, row_sum = lax.stop_gradient(statistics[..., :1]), statistics[..., 1:]
    if differentiates_max(spec):
        ties = replace(site, spec=replace(over_ties(spec, len(arrays.tensors)), dtype=DType.FLOAT32))
        count = _core(ties, arrays._replace(tensors=[*arrays.tensors, row_max[..., 0]]))[1][..., 1:]
        rise = jnp.log(jnp.maximum(count, 0.5))
        rise -= lax.stop_gradient(rise)  # zero, with its gradient
        row_max, row_sum = row_max + rise, row_sum * jnp.exp(-rise)

    def of_rows(expr: Expr, point: Array = row_max, total: Array = row_sum) -> Array:
        scope = Scope.of_rows(out.shape, arrays.tensors).given(row_max=point, row_sum=total)
        return jnp.broadcast_to(site.evaluate(expr, scope, arrays), row_sum.shape)

    if (factor := output_factor(spec)) is not None:
        # A row that hides every key would multiply its zero gradient by infinity.
        empty = (row_sum == 0) & spec.has_softmax
        elsewhere = of_rows(factor, jnp.where(empty, 0.0, row_max), jnp.where(empty, 1.0, row_sum))
        out *= jnp.where(empty, lax.stop_gradient(of_rows(factor)), elsewhere)
    return out.astype(DTYPES[spec.dtype]), jnp.concatenate([row_sum[..., :0], *map(of_rows, spec.row_outputs)], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _core(site: Site, arrays: Arrays) -> tuple[Array, Array]:
    return passes.forward(site, arrays)


def _core_forward(site: Site, primals: Arrays) -> tuple[tuple[Array, Array], Any]:
    arrays, score = custom_vjp_primal_tree_values(primals), site.spec.score
    learned, reads_dots = {load.slot for load in learned_loads(score)}, bool(derivative(score, SCORE).factor)
    is_wanted = Arrays(
        primals.q.perturbed and reads_dots,
        primals.k.perturbed and reads_dots,
        primals.v.perturbed,
        [tensor.perturbed and slot in learned for slot, tensor in enumerate(primals.tensors)],
    )
    results = passes.forward(site, arrays)
    # What is saved must be arrays, so the wishes travel as the structure of a tree.
    return results, (arrays, jax.tree.map(lambda wish: () if wish else None, is_wanted), results)


def _core_backward(site: Site, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Arrays]:
    arrays, wishes, (out, statistics) = saved
    wanted = Arrays._make((*(wish is not None for wish in wishes[:3]), [wish is not None for wish in wishes.tensors]))
    d_out, d_statistics = (jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in cotangents)
    found = passes.backward(site, arrays, wanted, CoreResults(out, statistics, d_out, d_sum=d_statistics[..., 1:]))
    gradients = Arrays(found.q, found.k, found.v, [found.tensors.get(slot) for slot in range(len(arrays.tensors))])
    return (jax.tree.map(lambda x, d: None if d is None else d.astype(x.dtype), arrays, gradients),)


_core.defvjp(_core_forward, _core_backward, symbolic_zeros=True)


def weight_sums(site: Site, arrays: Arrays, axis: int) -> Array:
    """Over axis 3 or 4 of (batch, head, group, query, key), as an attention whose result is ignored."""
    spec, q, k, heads = site.spec, arrays.q, arrays.k, arrays.q.shape[:3]
    if axis == 3:
        spec = transposed(spec, const(q.shape[2]))
        q, k = (jnp.broadcast_to(x, (*heads, *x.shape[3:])).reshape(len(q), -1, 1, *x.shape[3:]) for x in (k, q))
    summed = replace(site, spec=summing(spec))
    sums = trainable_attention(summed, Arrays(q, k, lax.stop_gradient(k), arrays.tensors))[1]
    return sums.reshape(*heads, 1, -1) if axis == 3 else sums


def weights(site: Site, arrays: Arrays) -> Array:
    """The program asked for the whole matrix, so XLA computes it."""
    dots = dot_products(arrays.q, arrays.k)
    scope = Scope.of_scores(Sizes._make(dots.shape), arrays.tensors).given(dots=dots)
    found = site.evaluate(as_computed(site.spec.score), scope, arrays)
    return jnp.broadcast_to(found, dots.shape).astype(DTYPES[site.spec.dtype])
