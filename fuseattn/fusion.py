"""The pass on its own, for graphs from FX or `torch.export`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from . import call_checks
from .cost.gpus import DEFAULT_GPU, Gpu
from .cost.problem import Problem
from .cost.roofline import Estimate
from .errors import DeclinedError
from .ops import tpu  # the package registers the operators
from .options import Options
from .passes import pipeline
from .passes.findings import Declined
from .passes.planning import Hardware
from .passes.rewrite.aliasing import Hazards, hazards_of
from .passes.rewrite.guards import guard_inputs
from .report.details import detailed
from .report.findings import Finding, finding_of
from .report.sites import Report, Site
from .runtime import dispatch
from .torch_private import pytree

call_checks.DEFINE_OPERATORS["jax"] = tpu.define_in_torchax


def _at_hand() -> Hardware:
    dispatcher = dispatch.current()

    def fastest(problem: Problem, gpu: Gpu, variant: str | None) -> Estimate | None:
        return next((plan.estimate for plan in dispatcher.ranked(problem, gpu, variant)), None)

    def gpu_of(device: torch.device) -> Gpu:
        return dispatcher.gpu_of(device) if dispatcher.runs_kernels(device) else DEFAULT_GPU

    return Hardware(gpu_of, dispatcher.runs_kernels, fastest)


def planning_for(gpu: Gpu | None) -> Hardware:
    """As if the kernels ran wherever the tensors are: on this GPU, or else on the one that they lie on."""
    at_hand = _at_hand()
    return replace(at_hand, gpu_of=lambda device: gpu or at_hand.gpu_of(device), is_pretended=True)


def rewrite(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> list[Site]:
    """For a real compile, which has no use for the sites' details."""
    return [finding.site for finding in findings_of(module, inputs, options)]


def findings_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> list[Finding]:
    return _findings(module, inputs, options, _at_hand())


def hazards_in(findings: Sequence[Finding]) -> Hazards:
    """Of one graph's findings."""
    return next((hazards_of(finding.fusion.traffic.trace) for finding in findings if finding.fusion), Hazards())


def _findings(module: fx.GraphModule, inputs: Sequence[Any], options: Options, hardware: Hardware) -> list[Finding]:
    outcomes = pipeline.rewrite(module, inputs, options, hardware)
    declined = [outcome for outcome in outcomes if isinstance(outcome, Declined) and not outcome.is_excluded]
    if options.strict and declined:
        sites = (str(finding_of(outcome).site) for outcome in declined)
        raise DeclinedError("\n".join(["strict mode, and attention was left unfused:", *sites]))
    return list(map(finding_of, outcomes))


def fuse(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    variant: str | None = None,
    strict: bool = False,
    take_over_sdpa: bool = True,
    batch_invariant: bool = False,
    fp8_prefill: bool = False,
    exclude: str | Sequence[str] = (),
    calibrate: bool = True,
) -> tuple[fx.GraphModule, Report]:
    """Returns a copy of the module with its attention fused, and the report. The copy shares the parameters.

    The copy is specific to the inputs' types and shapes, except for the sizes that `torch.export` was told are
    dynamic. A call that it cannot serve raises a `TypeError` or a `ValueError` that says what differs.
    """
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            f"fuse takes a torch.fx.GraphModule, not {type(graph_module).__name__}; "
            "get one from torch.export.export(model, args).module()"
        )
    options = Options(variant, strict, take_over_sdpa, batch_invariant, fp8_prefill, exclude, calibrate=calibrate)
    fused, findings = fused_copy(graph_module, example_inputs, options, _at_hand())
    return fused, Report([finding.site for finding in findings])


def fused_copy(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options, hardware: Hardware
) -> tuple[fx.GraphModule, list[Finding]]:
    fused = _copy_of(module)
    inputs = _distinct(_graph_inputs(fused, example_inputs), fused)
    findings = _findings(fused, inputs, options, hardware)
    if devices := {finding.fusion.attention.device for finding in findings if finding.fusion}:
        guard_inputs(fused, inputs, devices, hazards_in(findings))
    return fused, list(map(detailed, findings))


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, shared)


def _graph_inputs(module: fx.GraphModule, example_inputs: Sequence[Any]) -> list[Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = list(example_inputs) if len(example_inputs) == len(placeholders) else pytree.tree_leaves(example_inputs)
    if len(inputs) != len(placeholders):
        raise ValueError(f"the graph takes {len(placeholders)} inputs, but {len(inputs)} examples were given")
    traced = [node.meta.get("val", example) for node, example in zip(placeholders, inputs, strict=True)]
    return traced if any(map(_is_symbolic, traced)) else inputs


def _distinct(inputs: Sequence[Any], module: fx.GraphModule) -> list[Any]:
    """A tensor that is given twice, as in `(x, x, x)`, need not be at the next call."""
    seen, result = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}, []
    for value in inputs:
        with torch.enable_grad():
            result.append(value.view_as(value) if isinstance(value, Tensor) and id(value) in seen else value)
        seen.add(id(value))
    return result


def _is_symbolic(value: Any) -> bool:
    return any(isinstance(size, SymInt) for size in (value.shape if isinstance(value, Tensor) else [value]))
