"""The steps that the commands share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from rich.text import Text
from torch import Tensor

from ..cost.gpus import Gpu
from ..fusion import fused_copy, planning_for
from ..integration.explain import survey
from ..kernels.devices import gpu_of
from ..options import BACKEND_DEFAULTS, Options
from ..report.copies import private_copies
from ..report.findings import Finding
from ..report.planned import with_winners
from ..report.sites import RUNS_AS, headline
from ..runtime.calibration import TORCH
from ..torch_private import pytree
from . import training
from .failures import blaming
from .targets import Request, Target, load
from .terminal import Steps, text


def device_at_hand() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def default_gpu() -> Gpu:
    return gpu_of(torch.device(device_at_hand()))


def examine(
    request: Request,
    gpu: Gpu,
    steps: Steps,
    device: str | None = None,
    train_mode: bool = True,
    options: Options = BACKEND_DEFAULTS,
) -> tuple[Target, list[Finding]]:
    """With a device, the target is left ready to run there."""
    steps.note("Loading")
    with torch.no_grad():
        target = load(request, device)
    if request.train:
        with blaming(f"cannot train {request.name}"):
            training.prepare(target, train_mode)
    steps.note("Tracing")
    with blaming(f"cannot trace {target.note or request.name}"):
        if target.exported:
            assert isinstance(target.model, torch.fx.GraphModule)
            inputs = pytree.tree_leaves((target.args, target.kwargs))
            as_for_fuse = dataclasses.replace(options, strict=False, is_for_inductor=False)
            return target, fused_copy(target.model, inputs, as_for_fuse, planning_for(gpu))[1]
        traced = fresh(target) if device else target
        return target, survey(traced.model, traced.args, traced.kwargs, gpu, options)


def fresh(target: Target) -> Target:
    """A call may change its model's buffers or its inputs, as when it grows a cache."""
    return Target(*private_copies([target.model, target.args, target.kwargs]))


def tensors_in(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in pytree.tree_leaves_with_path(result):
        if isinstance(leaf, Tensor):
            yield name + pytree.keystr(path), leaf
        elif dataclasses.is_dataclass(leaf):
            for field in dataclasses.fields(leaf):
                yield from tensors_in(getattr(leaf, field.name, None), f"{name}{pytree.keystr(path)}.{field.name}")


def compiled(model: Callable[..., Any], backend: Any, **options: Any) -> Callable[..., Any]:
    return torch.compile(model, backend=backend, dynamic=False, options=options or None)


def heading(request: Request, target: Target) -> list[Text]:
    return [text(request.name, "bold"), *[text(target.note)] * bool(target.note)]


def run_summary(findings: Sequence[Finding]) -> list[Text]:
    on_cpu = "the CPU, where torch operators stand in for the kernels"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else on_cpu
    lines = [f"Ran on {device}.", headline([finding.site for finding in findings])]
    if left := sum(finding.site.runs_as == "sdpa" for finding in findings):
        lines.append(f"That is the plan for a GPU. Here, {left} of them ran as {RUNS_AS['sdpa']}.")
    ran = [with_winners(finding.site, finding.fusion) for finding in findings if finding.fusion]
    if lost := sum(TORCH in (site.winner, site.backward_winner) for site in ran):
        lines.append(f"At {lost} of them, torch's own kernel was faster in at least one pass, and ran instead.")
    return [*map(text, lines)]
