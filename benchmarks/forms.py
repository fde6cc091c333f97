"""Times forms beyond the textbook's, by Inductor and by fuseattn, as CUDA graph replays."""

import argparse
import functools
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import timing
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_leaves

CONTENDERS = ("Inductor", "fuseattn")


def normal(*shape):
    return torch.randn(shape, device=timing.DEVICE, dtype=torch.bfloat16)


def at(length):
    return torch.arange(length, device=timing.DEVICE)


def dots(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def distances(q):
    return at(q.shape[2])[:, None] - at(q.shape[2])


def causal(q, k):
    return dots(q, k).masked_fill(distances(q) < 0, -math.inf)


def plainly(program):
    return lambda *shape: (program, [normal(*shape) for _ in "qkv"])


def flex(documents, score_mod, *shape):
    document = at(shape[2]) * documents // shape[2]
    blocks = create_block_mask(
        lambda b, h, i, j: (i >= j) & (document[i] == document[j]), None, None, shape[2], shape[2], timing.DEVICE
    )
    return plainly(lambda q, k, v: flex_attention(q, k, v, score_mod, blocks))(*shape)


def softcap(score, *_):
    return torch.tanh(score / 50) * 50


def packed(*shape):
    bounds = [start * shape[0] // 8192 for start in (0, 3000, 3180, 4680, 5580, 5644, 7644, 8192)]
    starts, longest = torch.tensor(bounds, device=timing.DEVICE, dtype=torch.int32), bounds[1]
    return plainly(lambda *x: varlen_attn(*x, starts, starts, longest, longest, window_size=(-1, 0)))(*shape)


def hstu(q, k, v):
    lengths = torch.linspace(16, q.shape[2], len(q), device=q.device).long().view(-1, 1, 1, 1)
    return (F.silu(dots(q, k)) / q.shape[2] * ((distances(q) >= 0) & (at(q.shape[2]) < lengths))) @ v


def retention(q, k, v):
    rates, distance = torch.exp2(-5 - at(q.shape[1]) / 2).view(-1, 1, 1), distances(q)
    return (dots(q, k) * torch.where(distance >= 0, torch.exp(-rates * distance), 0).to(q.dtype)) @ v


def reading(read):
    def program(q, k, v):
        weights = causal(q, k).softmax(-1, dtype=torch.float32)
        return weights.to(v.dtype) @ v, read(weights)

    return plainly(program)


def shared_prompt(batch, kv_heads, prompt, size):
    def program(q, k, v, prompt_k, prompt_v):
        scores = torch.cat([torch.einsum("bhgd,hkd->bhgk", q, prompt_k), q @ k.mT], -1) * size**-0.5
        of_prompt, own = scores.softmax(-1).split([prompt, k.shape[2]], -1)
        return torch.einsum("bhgk,hkd->bhgd", of_prompt, prompt_v) + own @ v

    shapes = (batch, kv_heads, 4, size), *[(batch, kv_heads, 256, size)] * 2, *[(kv_heads, prompt, size)] * 2
    return program, [normal(*shape) for shape in shapes]


def relative_shift(batch, heads, length, size):
    def program(q, k, v, positions):
        padded = F.pad(dots(q, positions), (1, 0)).view(batch, heads, 2 * length, length)
        return (dots(q, k) + padded[:, :, 1:].view(batch, heads, length, -1)[..., :length]).softmax(-1) @ v

    return program, [*(normal(batch, heads, length, size) for _ in "qkv"), normal(heads, 2 * length - 1, size)]


def grouped(batch, heads, length, size):
    def program(q, k, v):
        k, v = (x.repeat_interleave(8, 1) for x in (k, v))
        return causal(q, k).softmax(-1) @ v

    return program, [normal(batch, count, length, size) for count in (heads, heads // 8, heads // 8)]


def dense(q, k, v):
    return dots(q, k).softmax(-1) @ v


def tangents(*shape):
    return lambda *x: torch.func.jvp(dense, x[:3], x[3:]), [normal(*shape) for _ in range(6)]


@dataclass(frozen=True)
class Form:
    name: str
    group: str
    build: Callable  # from the shape, to the program and its arguments
    shape: tuple

    @property
    def trains(self):
        return self.name.endswith("-train")


sigmoid = plainly(lambda q, k, v: (causal(q, k) - 8).sigmoid() @ v)
FORMS = [
    Form("flex-documents", "calls", functools.partial(flex, 5, None), (2, 16, 4096, 128)),
    Form("flex-softcap-train", "calls", functools.partial(flex, 1, softcap), (2, 16, 4096, 128)),
    *(Form(name, "calls", packed, (8192, 32, 128)) for name in ("varlen", "varlen-train")),
    *(Form(name, "no-softmax", sigmoid, (2, 16, 4096, 64)) for name in ("sigmoid", "sigmoid-train")),
    Form("hstu-train", "no-softmax", plainly(hstu), (32, 4, 2048, 128)),
    Form("retention", "no-softmax", plainly(retention), (2, 16, 4096, 128)),
    Form("key-mass", "readouts", reading(lambda p: p.sum(2)), (1, 16, 4096, 128)),
    Form("entropy", "readouts", reading(lambda p: -(p * (p + 1e-12).log()).sum(-1)), (1, 16, 4096, 128)),
    Form("weights-returned", "readouts", reading(lambda p: p.bfloat16()), (1, 16, 4096, 128)),
    Form("shared-prompt", "structure", shared_prompt, (64, 8, 32768, 128)),
    Form("relative-shift", "structure", relative_shift, (4, 8, 2048, 64)),
    Form("jvp", "structure", tangents, (8, 16, 1024, 64)),
    *(Form(name, "wide", grouped, (1, 16, 4096, 512)) for name in ("wide-causal", "wide-causal-train")),
    *(Form(name, "wide", plainly(dense), (1, 1, 16384, 512)) for name in ("wide-dense", "wide-dense-train")),
]


def step(form, call, *args):
    if not form.trains:
        return tree_leaves(call(*args))
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    out = call(*leaves, *args[3:])
    return [out.detach(), *torch.autograd.grad(out, leaves, args[0])]


def contender(form, program, name):
    return functools.partial(step, form, torch.compile(program, backend=name.lower(), dynamic=False))


def run_once(number, name):
    form = FORMS[number]
    program, args = form.build(*form.shape)
    contender(form, program, name)(*args)


def check(results, expected, what):
    for got, want in zip(results, expected, strict=True):
        if not (error := (got.float() - want).norm() / want.float().norm()) <= 3e-2:
            raise ValueError(f"{what} is off by {error:.3g}")


def measure(form):
    torch.compiler.reset()
    program, args = form.build(*form.shape)
    expected, graphs = step(form, program, *args), {}
    calls = {name: contender(form, program, name) for name in CONTENDERS}
    for name, call in calls.items():
        try:
            check(call(*args), expected, f"{name} on {form.name}")
            graphs[name] = timing.captured(call, [args])
        except Exception:
            traceback.print_exc()
    return timing.race(graphs)


def main():
    args, forms = timing.parse(argparse.ArgumentParser(description=__doc__), FORMS)
    timing.compile_ahead(args.jobs, run_once, [(FORMS.index(form), name) for name in CONTENDERS for form in forms])
    timing.print_heading("microseconds a call", ["Program", *CONTENDERS, "Inductor / fuseattn"])
    for form in forms:
        times = {name: round(time, 1) for name, time in measure(form).items()}
        ratio = f"{times['Inductor'] / times['fuseattn']:.2f}" if len(times) == len(CONTENDERS) else "n/a"
        timing.print_row(form.name, *(str(times.get(name, "n/a")) for name in CONTENDERS), ratio)
        timing.save(args.results / "forms.json", form.name, {"microseconds": times})


if __name__ == "__main__":
    main()
