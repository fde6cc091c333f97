"""Targets for the command line."""

import sys
from math import inf

import torch
import torch.nn.functional as F
from torch import nn

ODD_NAME = "[red]$x^$ it's:smile:\x1b[31m"


def head(seq=8192):
    with torch.device("meta"):
        inputs = [torch.empty(seq, 64, dtype=torch.float16) for _ in range(3)]
    return (lambda q, k, v: (q @ k.T).softmax(-1) @ v), inputs


class Layer(nn.Module):
    def __init__(self, sharpens=False):
        super().__init__()
        self.sharpens = sharpens

    def forward(self, q, k, v, padding):
        position = torch.arange(k.shape[2], device=q.device)
        hidden = (position > position[:, None]) | padding[:, None, None]
        k, v = k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        weights = F.dropout((q @ k.mT / 8).masked_fill(hidden, -inf).softmax(-1), 0.1, training=False)
        return (weights.square() if self.sharpens else weights) @ v


class Stack(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.layers, self.last = nn.ModuleList(Layer() for _ in range(4)), last
        self.add_module(last, Layer(sharpens=True))

    def forward(self, q, k, v, *, padding):
        return [layer(q, k, v, padding) for layer in (*self.layers, getattr(self, self.last))]


def stack(batch=2, seq=2048, dtype=torch.bfloat16, last="pool"):
    with torch.device("meta"):
        q, k, v = (torch.empty(batch, heads, seq, 64, dtype=dtype) for heads in (16, 4, 4))
        return Stack(last), (q, k, v), {"padding": torch.empty(batch, seq, dtype=torch.bool)}


def oddly_named():
    return stack(last=ODD_NAME)


class Causal(nn.Module):
    def forward(self, q, k, v):
        position = torch.arange(k.shape[-2], device=q.device)
        return (q @ k.mT * 0.25).masked_fill(position > position[:, None], -inf).softmax(-1) @ v


def small():
    print("building")
    return Causal(), dict(zip("qkv", map(torch.clone, torch.randn(3, 2, 48, 16)), strict=True))


class Gathering(nn.Module):
    def forward(self, q, k, v, table, ids):
        return (q @ k.mT + table[ids[:, None], ids]).softmax(-1) @ v


def gathering():
    return Gathering(), (*map(torch.clone, torch.randn(3, 2, 256, 16)), torch.randn(4, 4), torch.randint(4, (256,)))


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.dropout = nn.Linear(16, 16), nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout((x @ self.keys(x).mT / 4).softmax(-1)) @ x


def projected():
    return Projected(), torch.randn(48, 16)


def always_drops():
    return (lambda x: F.dropout((x @ x.mT).softmax(-1)) @ x), torch.randn(48, 16)


def overflows():
    return Causal(), [torch.full((8, 16), 1e3, dtype=torch.float16) for _ in range(3)]


def enclosed():
    layer, scale = nn.Linear(16, 16), torch.ones(16)
    return (lambda x: Causal.forward(None, layer(x) * scale, x, x)), torch.randn(48, 16)


def no_attention():
    return nn.Linear(4, 4), torch.randn(2, 4)


def raises():
    raise ValueError("no checkpoint\nin \x1b[1mthat folder")


def exits():
    sys.exit(3)


def only_a_model():
    return nn.Linear(4, 4)


def mismatched():
    def model(x):
        raise ValueError("expected a batch")

    return model, torch.randn(4)
