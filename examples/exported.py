"""Runs the pass alone on a graph from torch.export, with a dynamic length, then saves and loads the result."""

import io

import torch
from torch import nn

import fuseattn


class CrossAttention(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x, memory):
        scores = self.query(x) @ self.key(memory).mT * x.shape[-1] ** -0.5
        return scores.softmax(-1) @ self.value(memory)


@torch.no_grad()
def main():
    model, examples = CrossAttention(), (torch.randn(2, 128, 64), torch.randn(2, 512, 64))
    dynamic = {"x": None, "memory": {1: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(model, examples, dynamic_shapes=dynamic)

    fused, report = fuseattn.fuse(exported.module(), examples, strict=True)
    print(report, end="\n\n")

    # The process that loads it needs only `import fuseattn`, for the operators.
    archive = io.BytesIO()
    torch.export.save(torch.export.export(fused, examples, dynamic_shapes=dynamic), archive)
    archive.seek(0)
    loaded = torch.export.load(archive).module()

    longer = (examples[0], torch.randn(2, 900, 64))
    torch.testing.assert_close(loaded(*longer), model(*longer))
    print("Matches eager.")


if __name__ == "__main__":
    main()
