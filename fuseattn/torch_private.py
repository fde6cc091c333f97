"""Every use of a private torch API, so that a new release breaks one file at most."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, fake_tensor_tls, in_kernel_invocation_manager
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_scalar
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["FakeTensor", "HigherOrderOperator", "OpOverload", "ShapeEnv", "TorchDispatchMode", "guard_scalar", "pytree"]

# From a graph, its inputs and the patches to Inductor's configuration, to the compiled function.
Inductor = Callable[[fx.GraphModule, Sequence[Any], dict[str, Any]], Callable[..., Any]]
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
outside_modes = _disable_current_modes
is_subclass = is_traceable_wrapper_subclass
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default  # gives the log-sum-exp too
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
SDPA_KERNELS = (  # what SDPA dispatches to, and so what a checkpoint policy names
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    cpu_attention,
)
assert_async = torch.ops.aten._assert_async.msg
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
TORCH_ATTENTION_NAMES = (
    "scaled_dot_product",
    "multi_head_attention",
    "transformer_encoder_layer",
    "MultiheadAttention",
)


def fakify(inputs: Sequence[Any]) -> tuple[FakeTensorMode, list[Any]]:
    """Fake twins of a graph's inputs, with the symbolic sizes that Dynamo or the exporter gave them."""
    context = torch._guards.TracingContext.try_get()
    mode = torch._guards.detect_fake_mode(inputs) or FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)

    def twin(value: Any) -> Any:
        if not isinstance(value, Tensor) or (isinstance(value, FakeTensor) and value.fake_mode is mode):
            return value
        if context is not None and value in context.tensor_to_context:
            symbolic = context.tensor_to_context[value]
            return mode.from_tensor(value, symbolic_context=symbolic, source=symbolic.tensor_source)
        return mode.from_tensor(value, static_shapes=True)

    return mode, [twin(value) for value in inputs]


def fake_twin(tensor: Tensor) -> Tensor:
    """Of a parameter or a buffer, while `faking`."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    assert mode is not None
    with outside_modes():
        return tensor if isinstance(tensor, FakeTensor) else mode.from_tensor(tensor, static_shapes=True)


def swap_in_fakes(model: torch.nn.Module) -> FakeTensorMode:
    """Gives a model on the meta device CPU tensors that hold no memory, since some operators refuse `meta`."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for module in model.modules():
            for store in (module._parameters, module._buffers, vars(module)):
                for name, tensor in store.items():
                    if isinstance(tensor, Tensor):
                        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
                        is_weight = isinstance(tensor, torch.nn.Parameter)
                        store[name] = torch.nn.Parameter(fake, False) if is_weight else fake  # type: ignore[assignment]
    return mode


@contextlib.contextmanager
def allowing_meta_constants() -> Iterator[None]:
    """`torch.tensor(..., device="meta")` bypasses fake mode, and Dynamo would then refuse its result as an input."""
    before, fake_tensor_tls.allow_non_fake_inputs_override = fake_tensor_tls.allow_non_fake_inputs_override, True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def guards_are_checked() -> bool:
    """Whether Dynamo is compiling, and will compile again when an assumption about a size fails."""
    return torch._guards.TracingContext.try_get() is not None


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Runs operators on fake tensors, and undoes what a graph may leave changed."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, mode, "allow_non_fake_inputs", mode.allow_non_fake_inputs)
        mode.allow_non_fake_inputs = True
        stack.callback(torch.clear_autocast_cache)  # it must not keep fake tensors
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        # The caller may be inside a checkpoint, whose hooks must not see fake tensors.
        stack.enter_context(torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
            if not guards_are_checked():
                stack.enter_context(mode.shape_env.suppress_guards())
        with mode, enable_python_dispatcher():
            yield


def example_of(node: fx.Node) -> Any:
    """The result that Dynamo or the exporter saw."""
    return node.meta.get("example_value", node.meta.get("val"))


def is_under_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


class DualLevel(contextlib.AbstractContextManager["DualLevel"]):
    """Follows forward-mode differentiation through a graph's nodes, and leaves a level that they left open."""

    def __init__(self) -> None:
        self._entered = False

    @property
    def is_open(self) -> bool:
        return self._entered or is_in_dual_level()

    def note(self, target: Any) -> None:
        """A traced graph calls these directly, which `forward_ad` does not learn of."""
        if (name := getattr(target, "__name__", None)) in ("_enter_dual_level", "_exit_dual_level"):
            self._entered = name == "_enter_dual_level"

    def __exit__(self, *_: object) -> None:
        if self._entered:
            torch._C._exit_dual_level(0)  # levels do not nest


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def stands_for_number(tensor: Tensor) -> bool:
    """Under dynamic shapes a Python float arrives as a tensor, whose `item()` only this very object can answer."""
    return getattr(tensor, "item_memo", None) is not None


def keep_number(seen: Tensor, twin: Tensor) -> None:
    """Lets the twin of such a tensor answer `item()` too."""
    if stands_for_number(seen):
        twin.item_memo = seen.item_memo  # type: ignore[attr-defined]


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def local_tensor(tensor: Tensor) -> Tensor:
    """What a DTensor holds on this rank, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_unknown_subclass(tensor: Tensor) -> bool:
    """Whether it wraps other tensors, and not as a DTensor does."""
    return is_subclass(tensor) and local_tensor(tensor) is tensor


def storage_key(tensor: Tensor) -> int:
    tensor = local_tensor(tensor)
    has_storage = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_storage else id(tensor)


def storage_keys(tensors: Sequence[Tensor]) -> list[int]:
    """Equal for tensors that share a storage. It runs at every call, so plain tensors take a short way."""
    if _PLAIN_TYPES.issuperset(map(type, tensors)):
        with contextlib.suppress(NotImplementedError):  # a sparse tensor has no storage
            storages = [tensor.untyped_storage() for tensor in tensors]  # torch keeps one object for each
            return list(map(id, storages))
    return list(map(storage_key, tensors))


def set_storage(
    fake: Tensor,
    storage: torch.UntypedStorage,
    offset: int | torch.SymInt,
    shape: Sequence[int],
    strides: Sequence[int],
) -> None:
    assert isinstance(fake, FakeTensor)
    with torch.no_grad(), outside_modes(), in_kernel_invocation_manager(fake.fake_mode):
        fake.set_(storage, offset, shape, strides)


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def op_name(op: OpOverload) -> str:
    """`add` for aten.add.Tensor. Operators of other libraries keep their namespace."""
    return op._schema.name.removeprefix("aten::")


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the schema, defaults included."""
    formal = op._schema.arguments
    return {a.name: args[n] if n < len(args) else kwargs.get(a.name, a.default_value) for n, a in enumerate(formal)}


def list_positions(op: OpOverload) -> set[int]:
    """Of the arguments that are lists."""
    return {n for n, argument in enumerate(op._schema.arguments) if isinstance(argument.type, torch.ListType)}


def written_arguments(op: OpOverload) -> list[str]:
    if op_name(op) == "inductor::resize_storage_bytes_":  # Dynamo's `untyped_storage().resize_`, which declares none
        return [op._schema.arguments[0].name]
    return [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`."""
    name = op_name(op)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") and "::" not in name else None
    wanted = [(a.name, a.type) for a in op._schema.arguments]
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return next((other for other in overloads if [(a.name, a.type) for a in other._schema.arguments] == wanted), None)


def symbolic_expression(number: torch.SymInt) -> sympy.Expr:
    node = number.node
    # torch broadcasts a size such as `s // 4 - 8` once it has guarded that this is one, but keeps the expression.
    if node.has_hint() and node.hint == 1 and is_statically_true(node.shape_env, sympy.Eq(node.expr, 1)):
        return sympy.Integer(1)
    return _without_exact_divisions(node.expr)


@functools.lru_cache(maxsize=4096)
def _without_exact_divisions(expr: sympy.Expr) -> sympy.Expr:
    """torch leaves `s**2 // s` as it is."""

    def divided(top: sympy.Expr, bottom: sympy.Expr) -> sympy.Expr:
        ratio = sympy.cancel(top / bottom) if top.is_polynomial() and bottom.is_polynomial() else None
        return ratio if ratio is not None and sympy.denom(sympy.together(ratio)) == 1 else FloorDiv(top, bottom)

    return expr.replace(FloorDiv, divided)


def has_hint(number: torch.SymFloat | torch.SymBool) -> bool:
    return number.node.has_hint()


def size_hint(shape_env: ShapeEnv, expr: sympy.Basic) -> sympy.Basic:
    """The expression at the example's sizes. It keeps the symbols that depend on data."""
    return expr.xreplace(shape_env.backed_var_to_val)


def is_statically_true(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    return shape_env._maybe_evaluate_static(condition) is sympy.true


def emit_size(graph: fx.Graph, size: sympy.Expr, symbols: Mapping[sympy.Symbol, fx.Node]) -> Any:
    tracer = fx.proxy.GraphAppendingTracer(graph)
    result = sympy_interp(PythonReferenceAnalysis, {s: fx.Proxy(node, tracer) for s, node in symbols.items()}, size)
    return result.node if isinstance(result, fx.Proxy) else result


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


def is_in_aot_compile() -> bool:
    from torch._functorch import config

    return config.force_autograd_cache and config.bundled_autograd_cache


def keep_out_of_precompile_cache(graph: fx.GraphModule) -> None:
    """With `caching_precompile`, AOTAutograd files its work under this name, and a later process runs that alone."""
    vars(graph).pop("_backend_id", None)


def serializable(
    call: Callable[..., Any], compiled: Any, rewrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """`call`, in the form that `aot_compile` can save. It wraps Inductor's `compiled`, as `rewrap` will at a load."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    def run(*inputs: Any) -> Any:
        return call(*inputs)

    run.serialize = lambda: _WrappedCacheEntry(compiled.serialize(), rewrap)  # type: ignore[attr-defined]
    return BundledAOTAutogradSerializableCallable(run)


@dataclass
class _WrappedCacheEntry:
    """Stands in for AOTAutograd's cache entry, which is all that torch saves of a compiled function."""

    entry: Any
    rewrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    sanitized_aot_config: None = None  # torch reads it, only to pass it to `wrap_post_compile`

    def wrap_post_compile(self, *_: Any) -> Callable[[list[Any]], Any]:
        from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

        call = self.rewrap(deserialize_bundled_cache_entry(self.entry))
        return lambda inputs: call(*inputs)


def wrap_checkpoint_policy(body: fx.GraphModule, decide: Callable[..., Any]) -> None:
    """If this is a selective checkpoint's body, `decide(policy, context, op, ...)` answers in place of its policy."""
    if (original := body.meta.get("_checkpoint_context_fn")) is not None:
        contexts = functools.partial(_checkpoint_contexts, original, decide)  # AOTAutograd's cache pickles it
        vars(contexts)["cache_hash"] = getattr(original, "cache_hash", None)
        body.meta["_checkpoint_context_fn"] = contexts


def _checkpoint_contexts(original: Callable[[], Any], decide: Callable[..., Any]) -> Any:
    modes = original()
    for mode in modes:
        if getattr(mode, "policy_fn", None):  # a `context_fn` may give any dispatch modes
            mode.policy_fn = functools.partial(decide, mode.policy_fn)
    return modes


def inductor_error() -> type[Exception]:
    """What Inductor raises where it cannot lower a graph or build its code. Dynamo's restarts are not of this type."""
    from torch._inductor.exc import InductorError

    return InductorError


def lazy_graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """It generates its code only when it is called."""
    return _LazyGraphModule(root, graph)


def next_autograd_number() -> int:
    """This thread numbers the nodes of autograd's graph as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def compiled_autograd_node(values: Iterable[Any], start: int) -> Any:
    """AOTAutograd's node for a call that began at `start`, from its results and inputs. None if it made none."""
    for value in values:
        pending = [value.grad_fn] if isinstance(value, Tensor) else []
        while pending:  # views and writes to inputs are replayed after that node
            if (node := pending.pop()) is not None and start <= node._sequence_nr() < 2**63:
                if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                    return node
                pending += [source for source, _ in node.next_functions]
    return None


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


def _budget_marks(joint: fx.Graph) -> list[tuple[dict[str, Any], str]]:
    """Where nodes override the configured budget: a dict and its key. torch 2.11 has no regions."""
    region = getattr(fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", "")
    places = (x for node in joint.nodes for x in ((node.meta, "memory_budget"), (node.meta.get("custom", {}), region)))
    return [(store, key) for store, key in places if store.get(key) is not None]


def activation_memory_budget(joint: fx.Graph) -> float:
    """The least that the partitioner may be given for this graph."""
    from torch._functorch import config

    return min((store[key] for store, key in _budget_marks(joint)), default=config.activation_memory_budget)


def set_activation_memory_budget(joint: fx.Graph, budget: float) -> None:
    for store, key in _budget_marks(joint) or [(joint.output_node().meta, "memory_budget")]:
        store[key] = budget


def custom_pass_base() -> type:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def reset_cuda_graphs() -> None:
    """Importing Inductor here would add to the backends that Dynamo is looping over."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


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


def numerical_settings() -> tuple[Any, ...]:
    """What a plan may depend on, by calls that cost less than the public ones."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul"), torch._C._get_deterministic_algorithms()


def cuda_calls() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., Tensor]]:
    """The current device, a device's current stream, and `empty_strided(shape, strides, dtype)` on the current one."""
    guards: Any = torch._C._dynamo.guards
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, guards._empty_strided_cuda


def operators_are_observed() -> bool:
    """By a profiler, or by a dispatch mode."""
    return torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


def call_by_attribute(op: OpOverload, attribute: str) -> None:
    """Makes Inductor's Python wrappers call that attribute of the operator, in place of the operator."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    name = f"torch.ops.{op}"

    def write_call(node: Any, writeline: Callable[[Any], None]) -> None:
        node.python_kernel_name = f"{name}.{attribute}"
        writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))

    registry.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = registry.CustomCodegen(python=write_call)


def autograd_kernel(op: OpOverload, backward: Callable[..., Any], setup_context: Callable[..., Any] | None) -> Any:
    """What `torch.library.register_autograd` would register. It takes the dispatch keys first."""
    from torch._library.autograd import Info, make_autograd_impl

    return make_autograd_impl(op, Info(backward, setup_context))
