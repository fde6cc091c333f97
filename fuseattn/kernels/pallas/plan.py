"""The plan of a call on a TPU: one JAX function, and the program that specialises it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...cost.gpus import Gpu
from ...ir.analysis.masks import Mask, find_mask, without_mask
from ...ir.build import rewrite
from ...ir.derivatives import derivative
from ...ir.expr import SCORE, TRUE, Expr, const, index
from ...ir.spec import Spec
from ...ir.weights import as_computed
from ..backward.call import Backward
from ..call import Call
from ..launch_plan import Buffer, JaxStep, LaunchPlan
from ..plan_builder import contiguous_strides
from ..problems import problem_of
from .config import LANES, PallasConfig
from .integers import overflows, with_clamped_limits
from .source import KernelSource, can_hold, is_matrix, kernel_source
from .tiling import Sizes, Tiling


@dataclass(frozen=True)
class Learned:
    load: Expr
    source: KernelSource | None  # None if no kernel can sum its gradient, which is then evaluated in blocks


@dataclass(frozen=True)
class Program:
    spec: Spec  # for these sizes, with no scalars
    tiling: Tiling
    source: KernelSource
    declined: str | None  # why the kernels cannot take the call, which XLA then evaluates in blocks
    # The gradients that a backward pass gives:
    d_q: bool = False
    d_k: bool = False
    d_v: bool = False
    learned: tuple[Learned, ...] = ()

    @property
    def mask(self) -> Mask:
        return find_mask(self.spec.score)


def specialised(root: Expr, sizes: Sizes, scalars: Sequence[int]) -> Expr:
    """With the call's sizes, which bound its integers."""

    def known(expr: Expr) -> Expr | None:
        if expr.op in Sizes._fields:
            return index(expr.op, getattr(sizes, expr.op))
        return const(scalars[expr.slot]) if expr.op == "scalar" else None

    return with_clamped_limits(rewrite(root, known))


def forward_plan(config: PallasConfig, call: Call, tpu: Gpu) -> LaunchPlan:
    spec, tiling = _specialised_call(call, config)
    output = spec.output if config.splits == 1 else None  # else XLA merges the splits, and finishes
    source = kernel_source(_score_functions(spec) | {"output": output}, tiling)
    program = Program(spec, tiling, source, _why_declined(spec, source, tiling, call, tpu))
    rows = config.splits * tiling.sizes.batch * tiling.sizes.head * tiling.groups * tiling.rows
    buffers = _input_buffers(source, tiling)
    if config.splits > 1 or spec.row_outputs:
        buffers.append(_buffer("statistics", rows, LANES))
    if config.splits > 1:
        buffers.append(_buffer("partial_results", rows, call.v.shape[4]))
    return LaunchPlan((JaxStep(f"{__package__}.device.forward:run", program, tuple(buffers)),))


def backward_plan(config: PallasConfig, call: Backward, tpu: Gpu) -> LaunchPlan:
    spec, tiling = _specialised_call(call.forward, config)
    functions = _score_functions(spec)
    by_dots = {f"d_{name}": _derivative(functions[name], SCORE) for name in ("masked", "unmasked")}
    source = kernel_source(functions | by_dots, tiling)

    def learned(load: Expr) -> Learned:
        # Every tile counts as masked, since a loaded mask of zeros has a gradient too.
        own = functions | {"unmasked": None, "d_masked": _derivative(functions["masked"], load)}
        found = kernel_source(own, tiling)
        takes = can_hold(load, tiling, _tensor_sizes(call.forward))
        takes = takes and not _why_declined(spec, found, tiling, call.forward, tpu)
        return Learned(load, found if takes else None)

    program = Program(
        spec,
        tiling,
        source,
        _why_declined(spec, source, tiling, call.forward, tpu),
        d_q=call.d_q is not None,
        d_k=call.d_k is not None,
        d_v=call.d_v is not None,
        learned=tuple(map(learned, replace(call, forward=replace(call.forward, spec=spec)).learned)),
    )
    row_stats = _buffer("row_stats", math.prod(call.d_out.shape[:4]), LANES)
    step = JaxStep(f"{__package__}.device.backward:run", program, (row_stats, *_input_buffers(source, tiling)))
    return LaunchPlan((step,))


def _specialised_call(call: Call, config: PallasConfig) -> tuple[Spec, Tiling]:
    spec, sizes = call.spec, Sizes._make((*call.q.shape[:4], call.k.shape[3]))

    def known(root: Expr) -> Expr:
        return specialised(root, sizes, call.captured.scalars)

    spec = replace(
        spec,
        score=known(spec.score),
        output=known(spec.output),
        row_outputs=tuple(map(known, spec.row_outputs)),
        dropout_mask=spec.dropout_mask and known(spec.dropout_mask),
    )
    return spec, Tiling(sizes, config)


def _score_functions(spec: Spec) -> dict[str, Expr | None]:
    """`unmasked` serves the tiles that a mask leaves whole."""
    has_mask = find_mask(spec.score).full is not TRUE
    return {
        "masked": as_computed(spec.score),
        "unmasked": as_computed(without_mask(spec.score)) if has_mask else None,
        "dropout_mask": spec.dropout_mask,
    }


def _derivative(score: Expr | None, source: Expr) -> Expr | None:
    return score and derivative(score, source).over(1.0)


def _tensor_sizes(call: Call) -> list[int]:
    return [tensor.numel() for tensor in call.captured.tensors]


def _why_declined(spec: Spec, source: KernelSource, tiling: Tiling, call: Call, tpu: Gpu) -> str | None:
    held = [x.expr for x in source.inputs if not x.by_distance]
    if not all(can_hold(expr, tiling, _tensor_sizes(call)) for expr in held):
        return "it gathers from a table by both the query and the key"
    if overflows(*spec.roots):
        return "its integers pass 32 bits"
    by_row = [x.expr for x in source.inputs if tiling.varies_by_row(x.expr) or "key" not in x.expr.reads]
    matrices = sum("key" in expr.reads for expr in by_row)
    if tiling.config.vmem_bytes(problem_of(call), matrices, len(by_row) - matrices) > tpu.shared_bytes:
        return "the blocks of its tensors do not fit VMEM"
    return None


def _input_buffers(source: KernelSource, tiling: Tiling) -> list[Buffer]:
    """A matrix is the user's own tensor, where its type and layout allow."""
    buffers = []
    for n, fetched in enumerate(source.inputs):
        *outer, rows, keys = tiling.shape_of(fetched.expr)
        if fetched.by_distance:
            windows = tiling.windows
            buffers.append(_buffer(f"input{n}", *outer, windows.total, windows.margin + tiling.config.keys))
        elif not is_matrix(fetched.expr) or tiling.config.packed:
            buffers.append(_buffer(f"input{n}", *outer, rows, max(keys, LANES)))
    return buffers


def _buffer(name: str, *shape: int) -> Buffer:
    return Buffer(shape, contiguous_strides(shape), torch.float32, name)
