"""Decomposes fused ATen operators such as SDPA into matmuls and a softmax, so that one matcher serves for all.

Each function takes an operator's arguments by name and returns its leading results, or None to leave it whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Arguments = dict[str, Any]
Results = tuple[Tensor | None, ...] | None
Once = Callable[..., Any]  # `Recorder.once`
FLEX, VARLEN = "flex_attention", "torch_attn::_varlen_attn"  # each has a module of its own


def _added_product(a: Arguments) -> Results:
    left, right = (a["batch1"], a["batch2"]) if "batch1" in a else (a["mat1"], a["mat2"])
    if "mat1" in a and a["self"].dim() < 2 and a["alpha"] == 1:
        return None  # a linear layer
    product = (torch.bmm if "batch1" in a else torch.mm)(left, right)
    product = product if isinstance(a["alpha"], int) and a["alpha"] == 1 else product * a["alpha"]
    return (product if a["beta"] == 0 else torch.add(product, a["self"], alpha=a["beta"]),)


def _distances(a: Arguments) -> Results:
    """torch too computes these by a matmul, with the same cancellation. A distance of zero takes no gradient."""
    left, right = a["x1"], a["x2"]
    left_norms, right_norms = (x.pow(2).sum(-1, keepdim=True) for x in (left, right))
    squares = left @ right.transpose(-2, -1) * -2 + left_norms + right_norms.transpose(-2, -1)
    return (squares.sqrt().masked_fill(squares <= 0, 0),)


def with_heads_of(q: Tensor, shared: Tensor) -> Tensor:
    return shared if shared.shape[-3] == q.shape[-3] else shared.repeat_interleave(q.shape[-3] // shared.shape[-3], -3)


def scaled_dots(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """These kernels add the mask in float32, where a score is not rounded away beside float16's lowest number."""
    q, k = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (q, k))
    return q @ k.transpose(-2, -1) * (q.shape[-1] ** -0.5 if scale is None else scale)


def _scaled_dot_product(a: Arguments, causal_from_last_key: bool = False) -> Results:
    q = a["query"]
    k, v = with_heads_of(q, a["key"]), with_heads_of(q, a["value"])
    scores = scaled_dots(q, k, a["scale"])
    if (mask := a.get("attn_mask", a.get("attn_bias"))) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if a["is_causal"]:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.where(visible.tril(k.shape[-2] - q.shape[-2] if causal_from_last_key else 0), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype)
    return (F.dropout(weights, a["dropout_p"]) @ v,)


def _multi_head(a: Arguments) -> Results:
    def heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (a["num_head"], -1)).transpose(1, 2)

    if a["query"].is_nested:
        return None
    if a["query"] is a["key"] is a["value"]:
        q, k, v = map(heads, F.linear(a["query"], a["qkv_weight"], a["qkv_bias"]).chunk(3, -1))
    else:
        parts = zip((a["query"], a["key"], a["value"]), a["qkv_weight"].chunk(3), a["qkv_bias"].chunk(3), strict=True)
        q, k, v = (heads(F.linear(*part)) for part in parts)
    scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
    if (mask := a["mask"]) is not None:
        mask = mask[:, None, None] if a["mask_type"] == 1 and mask.dim() == 2 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), a["proj_weight"], a["proj_bias"])
    if not a["need_weights"]:
        return (out,)
    return out, weights.mean(1) if a["average_attn_weights"] else weights


def _encoder_layer(a: Arguments) -> Results:
    def normalised(x: Tensor, n: int) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], a[f"norm_weight_{n}"], a[f"norm_bias_{n}"], a["eps"])

    def attended(x: Tensor) -> Tensor:
        results = _multi_head(a | {"query": x, "key": x, "value": x, "num_head": a["num_heads"], "need_weights": False})
        assert results is not None and results[0] is not None
        return results[0]

    def fed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, a["ffn_weight_1"], a["ffn_bias_1"])
        return F.linear(F.gelu(hidden) if a["use_gelu"] else F.relu(hidden), a["ffn_weight_2"], a["ffn_bias_2"])

    x = a["src"]
    if x.is_nested:
        return None
    for n, block in enumerate((attended, fed_forward), start=1):
        x = x + block(normalised(x, n)) if a["norm_first"] else normalised(x + block(x), n)
    return (x,)


DECOMPOSITIONS: dict[str, Callable[[Arguments], Results]] = {
    "addmm": _added_product,
    "baddbmm": _added_product,
    "_euclidean_dist": _distances,
    "_scaled_dot_product_flash_attention_for_cpu": _scaled_dot_product,
    "_scaled_dot_product_flash_attention": lambda a: _scaled_dot_product(a, causal_from_last_key=True),
    "_scaled_dot_product_efficient_attention": _scaled_dot_product,
    "_scaled_dot_product_cudnn_attention": _scaled_dot_product,
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}


def is_one_kernel(name: str) -> bool:
    """Whether torch runs all of that operator's decomposition as one kernel."""
    return name in (FLEX, VARLEN) or (name in DECOMPOSITIONS and "scaled_dot_product" in name)
