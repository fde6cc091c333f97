"""Runs one pass of a site on JAX arrays. It is planned as any call is, on tensors of the meta device."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array
from torchax.ops.mappings import j2t_dtype

from ...errors import logger
from ...ir.dtypes import DType
from ...ir.evaluate import Captured
from ...ir.expr import ROW_MAX, ROW_SUM, WEIGHTED, Expr
from ...ir.policy import Policy
from ...ir.spec import Spec
from ...kernels.backward.call import Backward
from ...kernels.call import Call
from ...kernels.launch_plan import JaxStep
from ...kernels.pallas.device.backward import CoreResults
from ...kernels.pallas.device.blocks import Gradients, check_integers
from ...kernels.pallas.device.evaluate import Scope
from ...kernels.pallas.device.forward import DTYPES
from ...kernels.pallas.plan import specialised
from ...kernels.pallas.tiling import Sizes
from ...runtime import dispatch
from ...torch_private.operators import outside_modes
from ..attention import check_captured


@dataclass(frozen=True)
class Site:
    """What JAX takes for constant."""

    spec: Spec
    policy: Policy
    scalars: tuple[int, ...]

    def evaluate(self, root: Expr, scope: Scope, arrays: Arrays) -> Array:
        known = specialised(root, Sizes._make((*arrays.q.shape[:4], arrays.k.shape[3])), self.scalars)
        check_integers([known])
        return scope(known)


class Arrays(NamedTuple):
    q: Any
    k: Any
    v: Any
    tensors: Sequence[Any]


def forward(site: Site, arrays: Arrays) -> tuple[Array, Array]:
    """The result, and the row outputs. XLA does any work on the operands or the result that the site absorbed."""
    spec = site.spec
    if "feature" in spec.output.reads or any(spec.operands):
        return _with_absorbed_work(site, arrays)
    with outside_modes(), torch.DisableTorchFunction():
        step = _step_of(_meta_call(site, arrays))
    return pkgutil.resolve_name(step.function)(step.program, *arrays)


def backward(site: Site, arrays: Arrays, wanted: Arrays, results: CoreResults) -> Gradients:
    """Of a core. `wanted` has a boolean for each array."""
    with outside_modes(), torch.DisableTorchFunction():
        call = _meta_call(site, arrays)
        d_q, d_k, d_v = call.q if wanted.q else None, call.k if wanted.k else None, call.v if wanted.v else None
        d_tensors = {slot: x for slot, x in enumerate(call.captured.tensors) if wanted.tensors[slot]}
        step = _step_of(Backward(call, call.out.to(call.v.dtype), None, d_q, d_k, d_v, d_tensors))
    return pkgutil.resolve_name(step.function)(step.program, *arrays, results)


def _with_absorbed_work(site: Site, arrays: Arrays) -> tuple[Array, Array]:
    def operand(given: Array, row: Expr | None, length: str) -> Array:
        if row is None:
            return given
        computed = site.evaluate(row, Scope.of_rows(given.shape, arrays.tensors, length), arrays)
        return jnp.broadcast_to(computed, given.shape).astype(given.dtype)

    spec = site.spec
    q, k, v = map(operand, arrays[:3], spec.operands, ("query", "key", "key"))
    plain, arrays = replace(spec, operands=(None, None, None)), Arrays(q, k, v, arrays.tensors)
    if "feature" not in spec.output.reads:
        return forward(replace(site, spec=plain), arrays)
    state = replace(plain, output=WEIGHTED, dtype=DType.FLOAT32, row_outputs=(ROW_MAX, ROW_SUM, *spec.row_outputs))
    weighted, rows = forward(replace(site, spec=state), arrays)
    scope = Scope.of_rows(weighted.shape, arrays.tensors)
    scope = scope.given(weighted=weighted, row_max=rows[..., :1], row_sum=rows[..., 1:2])
    return site.evaluate(spec.output, scope, arrays).astype(DTYPES[spec.dtype]), rows[..., 2:]


def _meta_call(site: Site, arrays: Arrays) -> Call:
    def meta(array: Array) -> torch.Tensor:
        return torch.empty(array.shape, dtype=j2t_dtype(array.dtype), device="meta")

    spec, (q, k, v) = site.spec, map(meta, arrays[:3])
    captured = Captured([*map(meta, arrays.tensors)], site.scalars)
    check_captured(spec, captured)
    out, row_out = (q.new_empty((*q.shape[:4], width)) for width in (v.shape[4], len(spec.row_outputs)))
    return Call(spec, site.policy, q, k, v, captured, out, row_out)


def _step_of(call: Call | Backward) -> JaxStep:
    dispatcher = dispatch.current()
    tpu = dispatcher.gpu_of(torch.device("jax"))
    plan = dispatcher.plan_of(call, tpu)
    logger.debug("preparing %s", plan)
    (step,) = plan.launch_plan(call, tpu).steps
    assert isinstance(step, JaxStep)
    return step
