"""A mask and a bias that no hand-written kernel offers, written as plain tensor code.

Run it, or hand its factory to the command:

    fuseattn report examples/custom_mask.py:build --seq 8192 --dtype bfloat16 --plot tiles.png
"""

import math

import torch

import fuseattn

WINDOW, GLOBAL_TOKENS = 256, 16


def attention(q, k, v, slopes):
    position = torch.arange(q.shape[-2], device=q.device)
    distance = position[:, None] - position
    visible = (distance >= 0) & ((distance < WINDOW) | (position < GLOBAL_TOKENS))
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]) - slopes[:, None, None] * distance
    return scores.masked_fill(~visible, -math.inf).softmax(-1) @ v


def build(batch=1, seq=1024, dtype=torch.float32):
    q, k, v = (torch.randn(batch, 8, seq, 64, dtype=dtype) for _ in range(3))
    return attention, (q, k, v, 2.0 ** -torch.arange(1, 9, dtype=dtype))


def main():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, inputs = build()
    (site,) = fuseattn.explain(model, *inputs).sites
    print(f"Mask:  {site.mask}\nScore: {site.score}\n{site.tiles_skipped:.0%} of the tiles are skipped.")

    compiled = torch.compile(model, backend="fuseattn", options={"strict": True})
    torch.testing.assert_close(compiled(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    print("Matches eager.")


if __name__ == "__main__":
    main()
