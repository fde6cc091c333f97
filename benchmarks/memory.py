"""Prints the peak memory of plain causal attention over 131,072 tokens, beside that of its inputs and output."""

import math

import torch

TOKENS, HEADS, SIZE = 131_072, 8, 128


def attention(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    return (q @ k.mT * SIZE**-0.5).masked_fill(at[:, None] < at, -math.inf).softmax(-1) @ v


if __name__ == "__main__":
    operands = [torch.randn(1, HEADS, TOKENS, SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    out = torch.compile(attention, backend="fuseattn", options={"strict": True})(*operands)
    ratio = torch.cuda.max_memory_allocated() / sum(tensor.nbytes for tensor in (*operands, out))
    print(f"The peak is {ratio:.2f} times the inputs and output.")
