"""Operators' schemas, torch's own attention operators, and the dispatch modes around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

outside_modes = _disable_current_modes
# It gives the log-sum-exp too. This binding parses its arguments faster than the operator does.
cpu_attention: Any = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
SDPA_KERNELS = (  # what SDPA dispatches to, and so what a checkpoint policy names
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
)
assert_async = torch.ops.aten._assert_async.msg
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
TORCH_ATTENTION_NAMES = (
    "scaled_dot_product",
    "multi_head_attention",
    "transformer_encoder_layer",
    "MultiheadAttention",
    "flex_attention",
    "varlen_attn",
)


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
