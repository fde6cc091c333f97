"""Speed workloads: attention as a model author writes it, beside the best hand-written PyTorch call for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention, noop_mask

Extras = dict[str, Tensor]
BUCKETS = 32


def bucket(distance: Tensor) -> Tensor:
    """As in T5: half for each direction, exact up to 8 positions and logarithmic up to 128."""
    far = distance.abs()
    coarse = 8 + (torch.log(far.clamp(min=8).float() / 8) / math.log(128 / 8) * 8).long()
    return torch.where(far < 8, far, coarse.clamp(max=15)) + (distance > 0) * (BUCKETS // 2)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str  # one that starts with "train" times both passes. Tune nothing on untuned-flash or train-untuned
    batch: int
    heads: int
    kv_heads: int
    n_q: int
    n_kv: int
    dim: int
    form: str = "dense"
    dim_v: int | None = None
    window: int = 1024
    dropout: float = 0.0
    deterministic: bool = False

    @property
    def trains(self) -> bool:
        return self.group.startswith("train")

    def inputs(self, device: str = "cuda") -> tuple[Tensor, Tensor, Tensor, Extras]:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=self.trains)

        b, h, n = self.batch, self.heads, self.n_kv
        at = torch.arange(n, device=device)
        x: Extras = {}
        if self.form == "padding":
            x["length"] = torch.linspace(n // 4, n, b, device=device).int()
            x["valid"] = at < x["length"][:, None]
        elif self.form == "mask_tensor":
            x["length"] = torch.linspace(n // 2, n, b, device=device).int()
            keep = (at[:, None] >= at) & (at < x["length"][:, None, None, None])
            x["mask"] = torch.where(keep, 0.0, torch.finfo(torch.bfloat16).min).bfloat16()
        elif self.form == "documents":
            x["doc"] = torch.stack([(at * (5 + row) // n) for row in range(b)])
        elif self.form == "alibi":
            x["slope"] = torch.exp2(-8.0 * torch.arange(1, h + 1, device=device) / h)
        elif self.form == "bias":
            x["bias"] = normal(1, h, self.n_q, n)
        elif self.form == "table":
            x["table"] = torch.randn(BUCKETS, h, device=device, requires_grad=self.trains)  # float32, as under autocast
        elif self.form == "sinks":
            x["sink"] = normal(h)
        elif self.form == "evoformer":
            x["bias"], x["gate"] = normal(1, h, n, n), normal(b, h, n, self.dim)
            x["row_bias"] = torch.where(torch.rand(b, 1, 1, n, device=device) < 0.9, 0.0, -1e9).bfloat16()
        elif self.form == "static_cache":
            x["last"] = torch.linspace(n // 16, n // 4, b, device=device).long()
        shapes = (h, self.n_q, self.dim), (self.kv_heads, n, self.dim), (self.kv_heads, n, self.dim_v or self.dim)
        if self.form == "documents":  # tokens outermost, so that FlashAttention packs them with no copy
            q, k, v = (normal(b, length, heads, dim).detach().transpose(1, 2) for heads, length, dim in shapes)
            return *(t.requires_grad_(self.trains) for t in (q, k, v)), x
        q, k, v = (normal(b, *shape) for shape in shapes)
        return q, k, v, x

    def input_sets(self) -> list[tuple[Tensor, Tensor, Tensor, Extras]]:
        """Enough to exceed the L2 cache together. They share their extras."""
        *operands, extras = first = self.inputs()
        more = min(15, 400_000_000 // sum(t.nbytes for t in operands)) if self.n_q <= 32 else 1
        return [first, *((*self.inputs()[:3], extras) for _ in range(more))]

    def visible(self, x: Extras) -> Callable[..., Tensor] | None:
        """The mask as a function of (batch, head, query, key) indices, or None where every key is visible."""
        shift = self.n_kv - self.n_q

        def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return i + shift >= j

        return {
            "causal": causal,
            "softcap": causal,
            "alibi": causal,
            "window": lambda b, h, i, j: (i >= j) & (i - j < self.window),
            "sinks": lambda b, h, i, j: (i >= j) & (i - j < 128),
            "prefix": lambda b, h, i, j: (i >= j) | (j < 300),
            "local": lambda b, h, i, j: (i - j).abs() <= 64,
            "blocks": lambda b, h, i, j: i // 200 >= j // 200,
            "documents": lambda b, h, i, j: (i >= j) & (x["doc"][b, i] == x["doc"][b, j]),
            "padding": lambda b, h, i, j: x["valid"][b, j],
            "mask_tensor": lambda b, h, i, j: x["mask"][b, 0, i, j] == 0,
            "static_cache": lambda b, h, i, j: j <= x["last"][b],
        }.get(self.form)

    def indices(self, device: torch.device) -> list[Tensor]:
        sizes = (self.batch, self.heads, self.n_q, self.n_kv)
        return [torch.arange(n, device=device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(sizes)]

    def table_bias(self, table: Tensor) -> Tensor:
        _, _, i, j = self.indices(table.device)
        return F.embedding(bucket(j - i), table).permute(2, 0, 1)[None]

    def plain(self, q: Tensor, k: Tensor, v: Tensor, x: Extras) -> Tensor:
        """The textbook program. This is what a compiler is given."""
        if self.heads != self.kv_heads:
            k, v = (t.repeat_interleave(self.heads // self.kv_heads, dim=1) for t in (k, v))
        b, h, i, j = self.indices(q.device)
        s = q @ k.transpose(-2, -1) * self.dim**-0.5
        if self.form == "softcap":
            s = torch.tanh(s / 50.0) * 50.0
        if self.form == "alibi":
            s = s + x["slope"][:, None, None] * (j - i)
        if self.form == "table":
            s = s + self.table_bias(x["table"]).to(s.dtype)
        for name in ("bias", "row_bias", "mask"):
            if name in x:
                s = s + x[name]
        if self.form != "mask_tensor" and (visible := self.visible(x)) is not None:
            s = s.masked_fill(~visible(b, h, i, j), float("-inf"))
        if self.form == "sinks":
            s = torch.cat([s, x["sink"].view(1, -1, 1, 1).expand(self.batch, -1, self.n_q, 1)], dim=-1)
        p = torch.softmax(s, dim=-1, dtype=torch.float32).to(v.dtype)
        p = F.dropout(p, self.dropout) if self.dropout else p
        out = (p[..., :-1] if self.form == "sinks" else p) @ v
        return out * torch.sigmoid(x["gate"]) if "gate" in x else out

    def sdpa(self, x: Extras) -> Callable[..., Tensor]:
        """The same result through scaled_dot_product_attention. Any mask is built once, outside the timed call."""
        if self.form in ("softcap", "sinks", "alibi"):
            raise NotImplementedError(self.form)
        causal = self.form == "causal" and self.n_q == self.n_kv
        mask = x.get("mask")
        if mask is None and not causal and (visible := self.visible(x)):
            keep = visible(*self.indices(torch.device("cuda")))
            keep = keep.view(*[1] * (4 - keep.dim()), *keep.shape)
            mask = torch.where(keep, 0.0, float("-inf")).bfloat16()

        def call(q: Tensor, k: Tensor, v: Tensor, x: Extras) -> Tensor:
            bias = x["bias"] + x["row_bias"] if "row_bias" in x else x.get("bias", mask)
            bias = self.table_bias(x["table"]).to(q.dtype).contiguous() if "table" in x else bias
            out = F.scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=bias,
                dropout_p=self.dropout,
                is_causal=causal,
                enable_gqa=self.heads != self.kv_heads,
            )
            return out * torch.sigmoid(x["gate"]) if "gate" in x else out

        return call

    def flex(self, x: Extras) -> Callable[..., Tensor]:
        """The same result through FlexAttention, its mask in the cheapest form and built outside the timed call."""
        if self.dropout:
            raise NotImplementedError("dropout")
        buckets = bucket(torch.arange(1 - self.n_q, self.n_kv, device="cuda"))
        visible = self.visible(x)
        if self.form == "padding":
            visible = lambda b, h, i, j: j < x["length"][b]  # noqa: E731
        elif visible is None and self.n_q <= 32:
            visible = noop_mask  # without a block mask, FlexAttention does not split the keys
        blocks = visible and create_block_mask(visible, self.batch, None, self.n_q, self.n_kv)

        def call(q: Tensor, k: Tensor, v: Tensor, x: Extras) -> Tensor:
            score: Any = {
                "softcap": lambda s, b, h, i, j: torch.tanh(s / 50.0) * 50.0,
                "alibi": lambda s, b, h, i, j: s + x["slope"][h] * (j - i),
                "bias": lambda s, b, h, i, j: s + x["bias"][0, h, i, j],
                "table": lambda s, b, h, i, j: s + x["table"][buckets[j - i + self.n_q - 1], h],
                "evoformer": lambda s, b, h, i, j: s + x["bias"][0, h, i, j] + x["row_bias"][b, 0, 0, j],
            }.get(self.form)
            gqa = self.heads != self.kv_heads
            if self.form == "sinks":
                out, lse = flex_attention(q, k, v, score, blocks, enable_gqa=gqa, return_lse=True)
                return (out * torch.sigmoid(lse - x["sink"][:, None])[..., None]).to(q.dtype)
            out = flex_attention(q, k, v, score, blocks, enable_gqa=gqa)
            return out * torch.sigmoid(x["gate"]) if "gate" in x else out

        return torch.compile(call, dynamic=False)


WORKLOADS = [
    Workload("dense-d64-4k", "standard", 4, 32, 32, 4096, 4096, 64),
    Workload("dense-d128-4k", "standard", 4, 16, 16, 4096, 4096, 128),
    Workload("causal-d128-1k", "standard", 16, 16, 16, 1024, 1024, 128, "causal"),
    Workload("causal-gqa-d128-4k", "standard", 2, 32, 8, 4096, 4096, 128, "causal"),
    Workload("causal-d128-16k", "standard", 1, 16, 16, 16384, 16384, 128, "causal"),
    Workload("causal-d256-4k", "standard", 4, 8, 8, 4096, 4096, 256, "causal"),
    Workload("causal-mla-4k", "standard", 4, 16, 16, 4096, 4096, 192, "causal", 128),
    Workload("vit-577", "standard", 32, 16, 16, 577, 577, 64),
    Workload("padding-512", "variant", 64, 12, 12, 512, 512, 64, "padding"),
    Workload("mask-tensor-2k", "variant", 4, 32, 8, 2048, 2048, 128, "mask_tensor"),
    Workload("window-8k", "variant", 1, 32, 8, 8192, 8192, 128, "window"),
    Workload("documents-8k", "variant", 2, 16, 16, 8192, 8192, 128, "documents"),
    Workload("softcap-4k", "variant", 2, 32, 16, 4096, 4096, 128, "softcap"),
    Workload("alibi-4k", "variant", 4, 16, 16, 4096, 4096, 128, "alibi"),
    Workload("bias-1k", "variant", 16, 16, 16, 1024, 1024, 64, "bias"),
    Workload("sinks-4k", "variant", 1, 64, 8, 4096, 4096, 64, "sinks"),
    Workload("evoformer-384", "variant", 256, 8, 8, 384, 384, 32, "evoformer"),
    Workload("decode-b1-4k", "decode", 1, 32, 8, 1, 4096, 128),
    Workload("decode-b1-128k", "decode", 1, 32, 8, 1, 131072, 128),
    Workload("decode-b32-4k", "decode", 32, 32, 8, 1, 4096, 128),
    Workload("decode-mqa-16k", "decode", 8, 32, 1, 1, 16384, 128),
    Workload("decode-static-cache", "decode", 8, 32, 8, 1, 32768, 128, "static_cache"),
    Workload("decode-4-tokens", "decode", 4, 32, 8, 4, 16384, 128, "causal"),
    Workload("train-dense-d64-2k", "train", 8, 16, 16, 2048, 2048, 64),
    Workload("train-causal-gqa-4k", "train", 2, 32, 8, 4096, 4096, 128, "causal"),
    Workload("train-softcap-4k", "train", 2, 16, 16, 4096, 4096, 128, "softcap"),
    Workload("train-documents-4k", "train", 4, 16, 16, 4096, 4096, 128, "documents"),
    Workload("train-bias-1k", "train", 16, 16, 16, 1024, 1024, 64, "bias"),
    Workload("train-dropout-d64-2k", "train-more", 8, 16, 16, 2048, 2048, 64, dropout=0.1),
    Workload("train-dropout-causal-4k", "train-more", 2, 16, 16, 4096, 4096, 128, "causal", dropout=0.1),
    Workload("train-table-1k", "train-more", 16, 12, 12, 1024, 1024, 64, "table"),
    Workload("train-causal-d256-4k", "train-more", 4, 8, 8, 4096, 4096, 256, "causal"),
    Workload("cross-77", "untuned", 16, 8, 8, 4096, 77, 40),
    Workload("dense-d72-1k", "untuned", 16, 16, 16, 1024, 1024, 72),
    Workload("dense-1500", "untuned", 8, 20, 20, 1500, 1500, 64),
    Workload("causal-d96-3000", "untuned", 3, 24, 24, 3000, 3000, 96, "causal"),
    Workload("chunk-512-of-8k", "untuned", 4, 28, 4, 512, 8192, 128, "causal"),
    Workload("prefix-1800", "untuned", 6, 8, 1, 1800, 1800, 256, "prefix"),
    Workload("local-4k", "untuned", 8, 12, 12, 4096, 4096, 64, "local"),
    Workload("blocks-3k", "untuned", 2, 24, 24, 3072, 3072, 128, "blocks"),
    Workload("bias-144", "untuned", 512, 6, 6, 144, 144, 32, "bias"),
    Workload("decode-d64-2500", "untuned", 48, 14, 2, 1, 2500, 64),
    Workload("causal-d64-5000", "untuned-flash", 3, 32, 8, 5000, 5000, 64, "causal"),
    Workload("dense-d96-3500", "untuned-flash", 2, 24, 24, 3500, 3500, 96),
    Workload("causal-d192-3328", "untuned-flash", 2, 20, 20, 3328, 3328, 192, "causal", 128),
    Workload("causal-d256-5k", "untuned-flash", 1, 16, 8, 5120, 5120, 256, "causal"),
    Workload("window-768-5k", "untuned-flash", 3, 28, 4, 5120, 5120, 128, "window", window=768),
    Workload("documents-d64-5k", "untuned-flash", 4, 16, 16, 5120, 5120, 64, "documents"),
    Workload("train-window-d64-5k", "train-untuned", 3, 16, 4, 5120, 5120, 64, "window", window=768),
    Workload("train-window-7k", "train-untuned", 2, 24, 8, 7168, 7168, 128, "window", window=1536),
    Workload("train-sinks-d64-6k", "train-untuned", 1, 64, 8, 6144, 6144, 64, "sinks"),
    Workload("train-sinks-3k", "train-untuned", 3, 24, 6, 3072, 3072, 128, "sinks"),
    Workload("train-documents-d64-7k", "train-untuned", 2, 20, 20, 7168, 7168, 64, "documents"),
    Workload("train-documents-3k", "train-untuned", 3, 28, 4, 3072, 3072, 128, "documents"),
]
