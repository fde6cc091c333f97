"""What Dynamo is compiling, and what it has compiled."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule


def guards_are_checked() -> bool:
    """Whether Dynamo is compiling, and will compile again when an assumption about a size fails."""
    return torch._guards.TracingContext.try_get() is not None


def lazy_graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """It generates its code only when it is called."""
    return _LazyGraphModule(root, graph)


def is_compiler_signal(error: BaseException) -> bool:
    """Whether an exception is Dynamo's way to restart or skip a frame, and no fault."""
    from torch._dynamo import exc

    return isinstance(error, (exc.RestartAnalysis, exc.SkipFrame))


@contextlib.contextmanager
def stopped_by(signal: type[Exception]) -> Iterator[None]:
    """Lets a backend end a compiled call by raising `signal`. Dynamo's own failures are raised too."""
    from torch._dynamo import config, exc

    try:
        with config.patch(suppress_errors=False):
            yield
    except exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, signal):
            raise


def frame_being_compiled() -> types.CodeType:
    return torch._guards.TracingContext.get().traced_code[0]


def ends_in_graph_break(graph: fx.GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False))


def breaks_at_jagged_sdpa(graph: fx.GraphModule) -> str | None:
    """The `file:line` of an SDPA call on nested tensors, if Dynamo ends this graph because it cannot trace that call.

    It cannot where torch falls back on its math path, as on a CPU. The call's function and arguments are still on the
    stack of the frame.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if not ends_in_graph_break(graph) or not guards_are_checked():
        return None
    stack = [vars(entry.unwrap()) for entry in InstructionTranslator.current_tx().stack]
    calls = any(entry.get("value") is torch.nn.functional.scaled_dot_product_attention for entry in stack)
    if not calls or not any(tensor.get("is_nested") for tensor in stack):
        return None
    frame: Any = graph.compile_subgraph_reason.user_stack[-1]  # type: ignore[union-attr, index]
    return f"{frame.filename}:{frame.lineno}"


@contextlib.contextmanager
def watching_jagged_sdpa(notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` whenever SDPA really runs on nested tensors."""
    from torch.nested._internal import ops

    original = ops.jagged_scaled_dot_product_attention

    @torch.compiler.disable
    def watched(*args: Any, **kwargs: Any) -> Any:
        if not guards_are_checked():
            notify()
        return original(*args, **kwargs)

    ops.jagged_scaled_dot_product_attention = watched
    try:
        yield
    finally:
        ops.jagged_scaled_dot_product_attention = original


def is_split_for_ddp() -> bool:
    """Whether Dynamo cuts its graphs where DDP's buckets end, and hands the backend one piece at a time."""
    active = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return active is not None and torch._dynamo.utils.get_optimize_ddp_mode() == "ddp_optimizer"


def forget_compiled(code: types.CodeType) -> None:
    torch._dynamo.reset_code(code)


def forget_all_compiled() -> None:
    torch._dynamo.reset_code_caches()


def unlimited_recompiles() -> contextlib.AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given, if this is its result."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return model._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(model) if isinstance(model, types.FunctionType) else model


def named_backend(model: Any) -> tuple[Any, dict[str, Any]] | None:
    """The backend that `torch.compile` or `Module.compile` was given, and its keywords. None for the default one."""
    entries = model, getattr(model, "_compiled_call_impl", None), getattr(model, "forward", None)
    getters = (getattr(entry, "get_compiler_config", None) for entry in entries)
    if (getter := next((x for x in getters if isinstance(x, types.FunctionType)), None)) is None:
        return None
    context = inspect.getclosurevars(getter).nonlocals["self"]  # a compiled function has no attribute for it
    backend = torch._dynamo.eval_frame.innermost_backend(context.callback)
    return (backend.compiler_fn, backend.kwargs) if isinstance(backend, torch._TorchCompileWrapper) else None
