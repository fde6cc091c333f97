"""Finds a model's attention sites without compiling anything."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ..fusion import rewrite
from ..kernels.devices import without_kernels
from ..options import Options
from ..passes import torch_private as private
from ..passes.probe import written_inputs
from .sites import Report, Site


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what `torch.compile(model, backend="fuseattn")(*args, **kwargs)` would fuse.

    It needs no GPU, builds no kernel, and leaves the model, the inputs and the random state as they were. A model
    that traces as one graph is not even run; one with graph breaks is run, on copies of its buffers and inputs.
    """
    if not callable(model):
        raise TypeError(f"explain takes a model or a function, not {type(model).__name__}")
    model, args, kwargs = _private_copy((private.uncompiled(model), args, kwargs))
    # Dynamo keeps its compiled graphs on code objects, so each call gets its own.
    root = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    observer = _Observer(root.__code__)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        torch.random.fork_rng(devices),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        observer.undoing(),
        private.unlimited_recompiles(),
        without_kernels(),
        contextlib.suppress(_Finished),
    ):
        torch.compile(root, backend=observer, dynamic=False)(model, args, kwargs)
    return Report(observer.sites)


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


class _Finished(Exception):
    """The one graph of the program has been seen."""


class _Observer:
    """A backend that notes a graph's sites each time that the graph runs."""

    def __init__(self, root: types.CodeType) -> None:
        self.sites: list[Site] = []
        self._root = root
        self._frames: set[types.CodeType] = set()
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        frame = private.frame_being_compiled()
        self._frames.add(frame)
        whole_program = frame is self._root and not private.ends_in_graph_break(graph)
        written = [] if whole_program else written_inputs(graph, example_inputs)
        sites = rewrite(graph, example_inputs, Options())

        def run(*inputs: Any) -> Any:
            self.sites += sites
            if whole_program:
                raise _Finished
            for tensor in (inputs[n] for n in written):  # parameters and globals, which were not copied
                self._originals.setdefault(id(tensor), (tensor, tensor.detach().clone()))
            return graph(*inputs)

        return run

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, original in reversed(self._originals.values()):
                tensor.data.copy_(original)
            for frame in self._frames:  # or these graphs would count towards a real compile's limit
                private.forget_compiled(frame)


class _CopyingTensors(TorchFunctionMode):
    """`deepcopy` refuses tensors that have a history."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


def _private_copy(program: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Copies each part that can be copied. Parameters are shared."""
    model, args, kwargs = program
    owners = (getattr(model, "__self__", model), *args, *kwargs.values())
    memo = {id(weight): weight for owner in owners if isinstance(owner, nn.Module) for weight in owner.parameters()}

    def copied(part: Any) -> Any:
        try:
            with _CopyingTensors():
                return copy.deepcopy(part, memo)
        except Exception:  # it holds a lock, a file or the like
            return part

    return copied(model), tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}
