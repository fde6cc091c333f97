"""`fuseattn bench`: the whole model beside Inductor, and each site beside its prediction."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, fx

from ..fusion import rewrite
from ..options import Options
from ..report.copies import private_copies
from ..report.findings import Finding
from ..report.sites import NO_ATTENTION
from ..report.words import in_seconds
from ..torch_private import pytree
from ..torch_private.dynamo import unlimited_recompiles
from . import terminal, training
from .common import compiled, default_gpu, device_at_hand, examine, fresh, heading, run_summary, tensors_in
from .failures import BadInput, blaming
from .rows import rows_of
from .targets import Request, Target
from .terminal import text
from .timing import operator_seconds, race, wall_seconds

_BACKENDS = {"Inductor": "inductor", "fuseattn": "fuseattn"}
_WARM_UP_CALLS = 2


def print_timings(request: Request) -> None:
    with torch.set_grad_enabled(request.train), terminal.working(4 - request.train) as steps:
        target, findings = examine(request, default_gpu(), steps, device_at_hand())
        parts: list[RenderableType] = [text(NO_ATTENTION)]
        if findings:
            with blaming(f"{request.name} fails when compiled"), unlimited_recompiles():
                each_site: list[RenderableType] = []
                if not request.train:  # the cost model predicts no time for a backward pass
                    steps.begin("Timing each site")
                    each_site = list(_each_site(findings, _site_seconds(fresh(target))))
                whole = _whole_call(_model_seconds(target, steps, request.train), request.train)
                parts = [*run_summary(findings), "", whole, *each_site]
    terminal.show([*heading(request, target), *parts])


def _site_seconds(target: Target) -> list[float]:
    """Of each call of the operator, in order. Calls that are alike are measured once."""
    known: dict[str, float] = {}
    seconds: list[float] = []
    operator = torch.ops.fuseattn.attention.default

    def timed(*args: Any) -> Any:
        cache_key = repr(pytree.tree_map_only(Tensor, lambda x: (x.shape, x.stride(), x.dtype), args))
        if cache_key not in known:
            known[cache_key] = operator_seconds(operator, args)
        seconds.append(known[cache_key])
        return operator(*args)

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        rewrite(module, inputs, Options())
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                for node in part.graph.nodes:
                    node.target = timed if node.target is operator else node.target
                part.recompile()
        return module

    compiled(target.model, backend)(*target.args, **target.kwargs)
    return seconds


def _model_seconds(target: Target, steps: terminal.Steps, train: bool) -> dict[str, float]:
    """Without Inductor's, if the scores that it stores do not fit."""

    def call_seconds(model: Callable[..., Any], run: Callable[..., Any]) -> float:
        call = Target(model, *private_copies([target.args, target.kwargs]))  # a call may grow a cache

        def step() -> None:
            result = run(*call.args, **call.kwargs)
            if train:
                outputs = [output for _, output in tensors_in(result, "")]
                training.gradients(call, outputs, [output.detach() for output in outputs])

        return wall_seconds(step)

    contenders = {}
    for name, backend in _BACKENDS.items():
        steps.begin(f"Compiling with {name}")
        model = fresh(target).model
        contender = functools.partial(call_seconds, model, compiled(model, backend))
        try:
            for _ in range(_WARM_UP_CALLS):
                contender()
            contenders[name] = contender
        except Exception as error:  # Inductor wraps what it meets while it tunes kernels
            if backend == "fuseattn" or not isinstance(
                getattr(error, "inner_exception", error), torch.OutOfMemoryError
            ):
                raise
    steps.begin("Timing the model")
    with blaming("it does not run the same graphs again"), torch.compiler.set_stance("fail_on_recompile"):
        return race(contenders)


def _whole_call(model: dict[str, float], train: bool) -> RenderableType:
    whole = terminal.table(["Forward and backward" if train else "Whole call", "Time", "Speed-up"])
    for name in _BACKENDS:
        ratio = f"{model['Inductor'] / model[name]:.2f}x" if "Inductor" in model else "-"
        whole.add_row(name, in_seconds(model[name]) if name in model else "out of memory", ratio)
    return whole


def _each_site(findings: list[Finding], measured: list[float]) -> Iterator[RenderableType]:
    fused = [finding for finding in findings if finding.fusion]
    if len(fused) != len(measured):
        raise BadInput(f"one call fused {len(fused)} sites and the next {len(measured)}, so they cannot be timed")
    on_gpu = device_at_hand() == "cuda"
    if not fused:
        return

    each = terminal.table(["Each site", "Variant", "Sites", "Measured", "Predicted", *["Ratio"] * on_gpu], words=2)
    for row in rows_of(fused):
        seconds, predicted = statistics.fmean(measured[n] for n in row.positions), row.mean("predicted_seconds")
        cells = str(len(row.sites)), in_seconds(seconds), row.at_most + in_seconds(predicted)
        ratio = f"{row.at_least}{seconds / predicted:.2f}"
        each.add_row(text(row.label), row.site.variant, *cells, *[ratio] * on_gpu)
    yield from ("", each, "")
    if on_gpu:
        yield text("The whole call includes the host's time. Sites are timed in a CUDA graph.", "dim")
    else:
        yield text(f"Predictions are for the {default_gpu().name}, and so do not compare with these timings.", "dim")
