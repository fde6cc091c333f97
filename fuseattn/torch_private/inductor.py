"""Inductor's entry, options and generated wrappers."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

# From a graph, its inputs and the patches to Inductor's configuration, to the compiled function.
Inductor = Callable[[fx.GraphModule, Sequence[Any], dict[str, Any]], Callable[..., Any]]


def compile_with_inductor(graph: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=patches)  # type: ignore[return-value]


def divert_default_backend(
    compile_graph: Callable[[fx.GraphModule, Sequence[Any], dict[str, Any], Inductor], Callable[..., Any]],
) -> Callable[[], None]:
    """Sends the graphs of `backend="inductor"` to `compile_graph`, with their patches and the way on to Inductor.

    Returns what undoes that.
    """
    backend_type: Any = torch._TorchCompileInductorWrapper
    original = backend_type.__call__

    def diverted(backend: Any, graph: fx.GraphModule, inputs: Sequence[Any], config_patches: Any = None) -> Any:
        def inductor(graph: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
            twin = copy.copy(backend)  # Dynamo compares backends by their `config`
            twin.config = patches
            return original(twin, graph, inputs)

        return compile_graph(graph, inputs, backend.config | (config_patches or {}), inductor)

    backend_type.__call__ = diverted
    return functools.partial(setattr, backend_type, "__call__", original)


def inductor_error() -> type[Exception]:
    """What Inductor raises where it cannot lower a graph or build its code. Dynamo's restarts are not of this type."""
    from torch._inductor.exc import InductorError

    return InductorError


def inductor_options() -> dict[str, Any]:
    """The name and current value of every option."""
    from torch._inductor import config

    return config.get_config_copy()


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    """The options that a mode sets, or with None a table of all modes."""
    from torch._inductor import list_mode_options

    return list_mode_options(mode)


def validate_inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks types just as `backend="inductor"` would."""
    return torch._TorchCompileInductorWrapper(None, options, None).config


def custom_pass_base() -> type:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def reset_cuda_graphs() -> None:
    """Importing Inductor here would add to the backends that Dynamo is looping over."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class WrapperTensor(NamedTuple):
    """An argument in Inductor's Python wrapper."""

    base: str  # the variable that it is, or is a view of
    layout: str  # with its type and device
    hides_symbols: bool  # whether its layout has some that its own text does not show


def call_by_attribute(
    op: OpOverload, write: Callable[[list[str], list[str], list[WrapperTensor]], tuple[str, list[str]]]
) -> None:
    """Makes Inductor's Python wrappers call an attribute of the operator, in place of the operator.

    `write` gives it and the arguments' text, from that of the positional and keyword arguments, and their tensors.
    """
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    name = f"torch.ops.{op}"
    defaults = {f"{x.name}={x.default_value}" for x in op._schema.arguments if x.has_default_value()}

    def described(x: Any) -> WrapperTensor:
        sizes = *x.get_size(), *x.get_stride()
        is_hidden = "reinterpret_tensor(" not in x.codegen_reference() and not all(map(_is_number, sizes))
        return WrapperTensor(x.get_name(), f"{sizes} {x.get_dtype()} {x.get_device()}", is_hidden)

    class Line(ExternKernelAllocLine):
        def codegen(self, code: Any) -> None:
            node: Any = self.node
            args, keywords = node.codegen_args(), [x for x in node.codegen_kwargs() if x not in defaults]
            attribute, args = write(args, keywords, [*map(described, node.inputs)])
            node.python_kernel_name = f"{name}.{attribute}"
            self.wrapper._generate_extern_kernel_alloc_helper(node, args)
            node.python_kernel_name = name  # a C++ wrapper may be written from the same nodes

    custom = registry.CustomCodegen(python=lambda node, writeline: writeline(Line(V.graph.wrapper_code, node)))
    registry.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = custom


def _is_number(size: Any) -> bool:
    return isinstance(size, int) or size.is_Integer
