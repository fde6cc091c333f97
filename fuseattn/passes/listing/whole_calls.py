"""Calls that the probe cannot see into: torch's other attention kernels, and operators that run a graph."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...errors import cause_of
from ...torch_private import pytree
from ...torch_private.fakes import example_of, fakify, faking, keep_number
from ...torch_private.operators import HigherOrderOperator
from ...torch_private.tensors import is_subclass
from ..trace.probe import probe
from ..trace.refusal import Refusal
from ..trace.subgraphs import position_of_subgraph
from ..trace.values import Step, Trace, Value

_KERNELS = re.compile(r"flex_attention|torch_attn::_varlen_attn(_out)?|_\w*attention\w*|_transformer_encoder_layer_fwd")
# By a higher-order operator's name: what the user wrote, and how to do without it.
_BODIES = {
    "cond": ("torch.cond", "branch in Python, or compute the attention before the cond"),
    "while_loop": ("while_loop", "where the number of steps is known, write a Python loop"),
    "map_impl": ("map", "give the tensors a batch axis, or write a Python loop"),
    "scan": ("scan", "write a Python loop"),
    "invoke_subgraph": ("a nested_compile_region", "remove that decorator"),
    "autograd_function_apply": (
        "an autograd.Function",
        "if its backward is the true derivative, call the forward as a plain function",
    ),
}


def is_attention_kernel(value: Value) -> bool:
    return bool(_KERNELS.fullmatch(value.name)) and "backward" not in value.name


def kernel_refusal(kernel: Value) -> Refusal:
    if isinstance(obstacle := kernel.step.obstacle, Refusal):
        return obstacle
    if obstacle:
        return Refusal(f"its score_mod or mask_mod could not be traced: {cause_of(obstacle)}")
    if any(is_subclass(source.fake) for source in kernel.inputs):
        return Refusal("its tensors are of a subclass", "torch's kernel runs instead; plain tensors would fuse")
    if "varlen_attn" in kernel.name:
        return Refusal("it is a call of varlen_attn on a cache, or into a given tensor")
    hint = "torch's kernel runs instead; F.scaled_dot_product_attention on dense tensors would fuse"
    return Refusal(f"it is a call of {kernel.name}, which is not taken over", hint)


def bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a higher-order operator runs in the forward pass, unless the probe has descended into them."""
    if not isinstance(node.target, HigherOrderOperator) or position_of_subgraph(node) is not None:
        return []
    owner = node.graph.owning_module
    assert owner is not None
    attributes = (getattr(owner, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    found = [part for part in attributes if isinstance(part, fx.GraphModule)]
    if node.target.__name__ == "flex_attention":  # its graphs compute one score
        return []
    return found[:1] if node.target.__name__ == "autograd_function_apply" else found


def body_refusal(node: fx.Node) -> Refusal:
    name = getattr(node.target, "__name__", str(node.target))
    written, hint = _BODIES.get(name, (name, "move the attention out of that operator"))
    return Refusal(f"it lies inside {written}", hint)


def probe_body(body: fx.GraphModule, call: Step, outer_inputs: Sequence[Any]) -> Trace:
    """On new tensors, since those that the tracer saw belong to another fake mode than the outer graph's inputs."""

    def empty_like(seen: Tensor) -> Tensor:
        shape, strides = ((0,), (1,)) if seen.is_nested else (seen.shape, seen.stride())  # its readers are skipped
        twin = torch.empty_strided(shape, strides, dtype=seen.dtype, device=seen.device)
        keep_number(seen, twin)
        return twin

    examples: list[Any] = [example_of(node) for node in body.graph.find_nodes(op="placeholder")]
    with faking(fakify(outer_inputs)[0]):
        inputs = pytree.tree_map_only(Tensor, empty_like, examples)
    with torch.set_grad_enabled(call.grad_enabled):
        return probe(body, inputs)
