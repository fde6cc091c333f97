"""Fuses a small transformer written the textbook way, checks it against eager and times both."""

import math

import torch
from torch import nn
from torch.utils import benchmark

import fuseattn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        position = torch.arange(x.shape[1], device=x.device)
        scores = scores.masked_fill(position > position[:, None], -math.inf)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def milliseconds(model, x):
    timer = benchmark.Timer("model(x)", globals={"model": model, "x": x}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=1).median * 1e3


@torch.no_grad()
def main():
    gpu = torch.cuda.is_available()
    device, dtype, width, length = ("cuda", torch.float16, 1024, 4096) if gpu else ("cpu", torch.float32, 256, 2048)
    torch.manual_seed(0)
    model = nn.Sequential(Attention(width, heads=8), Attention(width, heads=8)).to(device, dtype)
    x = torch.randn(1, length, width, device=device, dtype=dtype)

    print(fuseattn.explain(model, x), end="\n\n")

    compiled = torch.compile(model, backend="fuseattn")
    got, expected = compiled(x), model(x)
    tolerance = 1e-2 if gpu else 1e-4
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
    print(f"Matches eager: the largest difference is {(got - expected).abs().max():.1e}.")
    print(f"On {device}: eager {milliseconds(model, x):.2f} ms, fuseattn {milliseconds(compiled, x):.2f} ms.")


if __name__ == "__main__":
    main()
