"""One training step of MeanFlow, whose target needs the model's forward-mode derivative."""

import math

import torch
from torch import nn

WIDTH, HEADS = 64, 4


class Velocity(nn.Module):
    """The mean velocity of the tokens `z` between the times `r` and `t`."""

    def __init__(self):
        super().__init__()
        self.times, self.qkv, self.out = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, z, r, t):
        x = z + self.times(torch.cat([t, t - r], -1))
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def loss(model, data, noise, r, t):
    z, velocity = (1 - t) * data + t * noise, noise - data
    mean, d_mean = torch.func.jvp(model, (z, r, t), (velocity, torch.zeros_like(r), torch.ones_like(t)))
    # The detach must be inside the compiled function: the fused tangent has no gradient.
    return (mean - (velocity - (t - r) * d_mean).detach()).square().mean()


def main():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, t = Velocity(), torch.rand(4, 1, 1)
        inputs = torch.randn(4, 256, WIDTH), torch.randn(4, 256, WIDTH), t * torch.rand_like(t), t
    compiled = torch.compile(loss, backend="fuseattn", options={"strict": True})
    got, want = (torch.autograd.grad(call(model, *inputs), [*model.parameters()]) for call in (compiled, loss))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    print("Matches eager.")


if __name__ == "__main__":
    main()
