"""Autograd's graph and kernels, forward mode, checkpoint policies and the partitioner's budget."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.autograd import forward_ad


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


def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Also in a level that a traced graph has opened."""
    return torch._unpack_dual(tensor, 0) if tensor.is_floating_point() else (tensor, None)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return torch._make_dual(primal, tangent, 0)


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


def autograd_kernel(op: OpOverload, backward: Callable[..., Any], setup_context: Callable[..., Any] | None) -> Any:
    """What `torch.library.register_autograd` would register. It takes the dispatch keys first."""
    from torch._library.autograd import Info, make_autograd_impl

    return make_autograd_impl(op, Info(backward, setup_context))
