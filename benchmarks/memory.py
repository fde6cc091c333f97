"""Measures the memory of plain causal attention, in inference and in training, and how that of other forms grows."""

import functools
import gc
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import timing
import torch

import forms

TOKENS, HEADS, SIZE = 131_072, 8, 128
TRAINING_TOKENS = (4096, 40_960)
GROWING = (
    "wide-causal-train",
    "flex-softcap-train",
    "varlen",
    "sigmoid-train",
    "key-mass",
    "entropy",
    "shared-prompt",
    "jvp",
)


def attention(q, k, v):
    at = torch.arange(q.shape[2], device=q.device)
    return (q @ k.mT * SIZE**-0.5).masked_fill(at[:, None] < at, -math.inf).softmax(-1) @ v


def normal(tokens):
    return torch.randn(1, HEADS, tokens, SIZE, device="cuda", dtype=torch.bfloat16)


def inference(call):
    operands = [normal(TOKENS) for _ in range(3)]
    out = call(*operands)
    return torch.cuda.max_memory_allocated() / sum(tensor.nbytes for tensor in (*operands, out))


def training(call, tokens):
    """The bytes saved for backward, and the peak of both passes. Each includes the operands."""
    saved = {}

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    before = torch.cuda.memory_allocated()
    operands, upstream = [normal(tokens).requires_grad_() for _ in range(3)], normal(tokens)
    torch.cuda.reset_peak_memory_stats()
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        out = call(*operands)
    torch.autograd.grad(out, operands, upstream)
    return sum(saved.values()), torch.cuda.max_memory_allocated() - before


def megabytes(call, tokens):
    try:
        training(call, tokens)  # compiling, and the libraries' workspaces, must not count
        return [f"{count / 1e6:,.1f}" for count in training(call, tokens)]
    except torch.OutOfMemoryError:
        return ["out of memory"] * 2


def peak_of_form(name, factor):
    """In MB with the operands, at a multiple of its length."""
    torch.compiler.reset()
    gc.collect()  # this process may have measured another
    (form,) = (form for form in forms.FORMS if form.name == name)
    shape, axis = [*form.shape], 0 if name == "varlen" else 2
    shape[axis] *= factor
    program, args = form.build(*shape)
    compiled = torch.compile(program, backend="fuseattn", dynamic=False, options={"strict": True})
    call = functools.partial(forms.step, form, compiled)
    call(*args)
    torch.cuda.reset_peak_memory_stats()
    call(*args)
    return torch.cuda.max_memory_allocated() / 1e6


def print_growth():
    timing.print_heading("MB", ["Program", "Peak", "At ten times the length", "Ratio"])
    with ProcessPoolExecutor(len(GROWING), mp_context=multiprocessing.get_context("spawn")) as pool:
        peaks = {name: [pool.submit(peak_of_form, name, factor) for factor in (1, 10)] for name in GROWING}
    for name, (short, long) in ((name, [x.result() for x in pair]) for name, pair in peaks.items()):
        timing.print_row(name, f"{short:,.0f}", f"{long:,.0f}", f"{long / short:.1f}")


def main():
    fused = torch.compile(attention, backend="fuseattn", dynamic=False, options={"strict": True})
    print(f"In inference, the peak is {inference(fused):.2f} times the inputs and output.\n")
    timing.print_heading("MB in training", ["Tokens", "fuseattn saves", "Its peak", "Eager saves", "Its peak"])
    for tokens in TRAINING_TOKENS:
        timing.print_row(f"{tokens:,}", *megabytes(fused, tokens), *megabytes(attention, tokens))
    torch.cuda.empty_cache()
    print()
    print_growth()


if __name__ == "__main__":
    main()
