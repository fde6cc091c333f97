"""Fake tensors, and running a graph on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode, fake_tensor_tls, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .dynamo import guards_are_checked
from .operators import outside_modes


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


def stands_for_number(tensor: Tensor) -> bool:
    """Under dynamic shapes a Python float arrives as a tensor, whose `item()` only this very object can answer."""
    return getattr(tensor, "item_memo", None) is not None


def keep_number(seen: Tensor, twin: Tensor) -> None:
    """Lets the twin of such a tensor answer `item()` too."""
    if stands_for_number(seen):
        twin.item_memo = seen.item_memo  # type: ignore[attr-defined]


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
