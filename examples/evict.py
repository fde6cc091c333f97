"""Shrinks a KV cache to the keys that received the most attention, as H2O does. The weights are never stored."""

import math

import torch

import fuseattn

KEPT, RECENT = 128, 32


def prefill(q, k, v):
    """The result, and the mass of each key."""
    position = torch.arange(q.shape[-2], device=q.device)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(position > position[:, None], -math.inf).softmax(-1)
    return weights @ v, weights.sum(-2)


def evicted(k, v, mass):
    """Each head keeps its most recent keys, and the heaviest of the others."""
    priority = torch.cat([mass[..., :-RECENT], torch.full_like(mass[..., -RECENT:], math.inf)], -1)
    kept = priority.topk(KEPT).indices.sort().values[..., None]
    return k.take_along_dim(kept, -2), v.take_along_dim(kept, -2)


def main():
    q, k, v = torch.randn(3, 1, 4, 1024, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    (site,) = fuseattn.explain(prefill, q, k, v).sites
    print(f"Peak memory: {site.peak_bytes_before / 1e6:.1f} MB in eager, {site.peak_bytes_after / 1e6:.1f} MB fused.")

    out, mass = torch.compile(prefill, backend="fuseattn", options={"strict": True})(q, k, v)
    print(f"The cache shrinks from {k.shape[-2]} keys to {evicted(k, v, mass)[0].shape[-2]}.")
    torch.testing.assert_close((out, mass), prefill(q, k, v), atol=1e-4, rtol=1e-4)
    print("Matches eager.")


if __name__ == "__main__":
    main()
