"""Finds a model's attention sites without compiling anything."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..cost.gpus import Gpu
from ..fusion import planning_for
from ..kernels.devices import without_kernels
from ..options import BACKEND_DEFAULTS, Options
from ..passes import pipeline
from ..passes.listing import jagged
from ..passes.planning import Hardware
from ..passes.trace import locate
from ..passes.trace.probe import written_inputs
from ..report.copies import private_copies
from ..report.details import detailed
from ..report.findings import Finding, finding_of
from ..report.sites import Report
from ..torch_private.dynamo import (
    ends_in_graph_break,
    forget_compiled,
    frame_being_compiled,
    named_backend,
    stopped_by,
    uncompiled,
    unlimited_recompiles,
    watching_jagged_sdpa,
)
from ..torch_private.fakes import allowing_meta_constants
from ..torch_private.tensors import forgetting_meshes
from .backend import Backend, split_options
from .install import installed_options


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what `torch.compile(model, backend="fuseattn")(*args, **kwargs)` would fuse.

    To give it options, pass the result of that `torch.compile`. Otherwise it takes those of `install`, if any.

    It needs no GPU, builds no kernel, and leaves the model, the inputs and the random state as they were. A model
    that traces as one graph is not even run; one with graph breaks is run, on copies of its buffers and inputs.
    """
    if not callable(model):
        raise TypeError(f"explain takes a model or a function, not {type(model).__name__}")
    options = split_options(None, options_of(model))[0]
    model, *copies = private_copies([uncompiled(model), *args, *kwargs.values()])
    args, kwargs = tuple(copies[: len(args)]), dict(zip(kwargs, copies[len(args) :], strict=True))
    with forgetting_meshes():
        return Report([finding.site for finding in survey(model, args, kwargs, options=options)])


def options_of(model: Callable[..., Any]) -> Mapping[str, Any]:
    """The backend's options that a compile of this model would have."""
    match named_backend(model):
        case (Backend(), keywords):
            return keywords.get("options", {})
    return installed_options()


def survey(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    gpu: Gpu | None = None,
    options: Options = BACKEND_DEFAULTS,
) -> list[Finding]:
    """Unlike `explain`, it lets a model with graph breaks change its own state and its inputs."""
    # Dynamo keeps its compiled graphs on code objects, so each call gets its own.
    root = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    observer = _Observer(root.__code__, getattr(model, "__self__", model), options, planning_for(gpu))
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        torch.random.fork_rng(devices),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        observer.undoing(),
        unlimited_recompiles(),
        without_kernels(),
        allowing_meta_constants(),
        watching_jagged_sdpa(observer.note_jagged_sdpa),
        stopped_by(_Finished),
    ):
        torch.compile(root, backend=observer, dynamic=False)(model, args, kwargs)
    return observer.findings


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


class _Finished(Exception):
    """The one graph of the program has been seen."""


class _Observer:
    """A backend that notes a graph's sites each time that the graph runs."""

    def __init__(self, root: types.CodeType, model: Any, options: Options, hardware: Hardware) -> None:
        self.findings: list[Finding] = []
        self._root, self._options, self._hardware = root, options, hardware
        self._names = {id(part): name for name, part in model.named_modules()} if isinstance(model, nn.Module) else {}
        self._frames: set[types.CodeType] = set()
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._jagged_calls_due = 0  # that a graph has listed, and that are yet to run

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        frame = frame_being_compiled()
        self._frames.add(frame)
        whole_program = frame is self._root and not ends_in_graph_break(graph)
        written = [] if whole_program else written_inputs(graph, example_inputs)
        outcomes = pipeline.rewrite(graph, example_inputs, self._options, self._hardware)
        findings = [detailed(finding_of(outcome)) for outcome in outcomes]
        if whole_program:  # stopping here spares Dynamo its guards
            self.findings = findings
            raise _Finished

        def run(*inputs: Any) -> Any:
            prefix = self._running_module()
            for finding in findings:
                name = ".".join(filter(None, (prefix, finding.site.module)))
                self.findings.append(replace(finding, site=replace(finding.site, module=name)))
            self._jagged_calls_due = sum(finding.site.reason == jagged.refusal().reason for finding in findings)
            for tensor in (inputs[n] for n in written):  # parameters and globals, which were not copied
                self._originals.setdefault(id(tensor), (tensor, tensor.detach().clone()))
            return graph(*inputs)

        return run

    def note_jagged_sdpa(self) -> None:
        """Dynamo cannot always trace the call, and then shows a backend nothing unless other operators precede it."""
        if self._jagged_calls_due:
            self._jagged_calls_due -= 1
        else:
            self.findings.append(finding_of(pipeline.jagged_call(self._running_module(), locate.running_line())))

    def _running_module(self) -> str:
        """After a graph break, Dynamo names modules from the one whose `forward` it resumed in."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and id(module := frame.f_locals.get("self")) in self._names:
                return self._names[id(module)]
            frame = frame.f_back
        return ""

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, original in reversed(self._originals.values()):
                tensor.data.copy_(original)
            for frame in self._frames:  # or these graphs would count towards a real compile's limit
                forget_compiled(frame)
