"""Trains a small language model whose attention has a custom mask and a learned bias, in plain PyTorch.

Each sequence repeats a few random tokens, so the model learns to look one period back. Run it, or hand its factory to
the command:

    fuseattn report examples/train.py:build --train --seq 8192 --dtype bfloat16
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import fuseattn

VOCABULARY, WIDTH, HEADS = 32, 64, 2
WINDOW, GLOBAL_TOKENS = 24, 4
PERIODS = (5, 8, 11)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.zeros(HEADS, WINDOW + 1))  # for each distance, and one for all beyond

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        distance = position[:, None] - position
        visible = (distance >= 0) & ((distance < WINDOW) | (position < GLOBAL_TOKENS))
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + self.bias[:, distance.clamp(0, WINDOW)]
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def sequences(batch, length):
    periods = torch.tensor(PERIODS)[torch.randint(len(PERIODS), (batch, 1))]
    return torch.randint(VOCABULARY, (batch, max(PERIODS))).gather(1, torch.arange(length) % periods)


def build(batch=8, seq=96):
    return Model(), sequences(batch, seq)


def train(steps, fused=True, dtype=torch.float32, seed=0, batch=8, length=96):
    """Yields each step's loss. A `dtype` of 16 bits runs under autocast."""
    torch.manual_seed(seed)
    model = Model().to(DEVICE)
    data = sequences(steps * batch, length + 1).to(DEVICE).split(batch)
    run = torch.compile(model, backend="fuseattn", options={"strict": True}) if fused else model
    biases = [block.attention.bias for block in model.blocks]
    weights = [weight for name, weight in model.named_parameters() if not name.endswith("attention.bias")]
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "lr": 5e-2}], lr=2e-3)
    for tokens in data:
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            logits = run(tokens[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(steps=60):
    print(fuseattn.explain(*build()), end="\n\n")
    for step, (fused, eager) in enumerate(zip(train(steps), train(steps, fused=False), strict=True), start=1):
        if step == 1 or step % 10 == 0:
            print(f"Step {step:3}: loss {fused:.4f}, eager's {eager:.4f}")
        torch.testing.assert_close(fused, eager, atol=1e-2, rtol=0)
    print("Matches eager.")


if __name__ == "__main__":
    main()
