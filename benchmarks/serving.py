"""Times a decode step, or a chunk of a prompt, over paged, quantised, latent and sparse caches.

Inductor and fuseattn are given the plain program. cuDNN and FlexAttention read only contiguous 16-bit caches, so theirs
is the same program with its reading compiled by Inductor and their call in place of the attention.
"""

import argparse
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import timing
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CONTENDERS = ("Inductor", "cuDNN", "FlexAttention", "fuseattn")
PAGE, LATENT, ROTARY = 16, 512, 64
DEVICE = "cuda"


def normal(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def as_stored(*cache):
    return cache


def contiguous(work):
    return as_stored, [normal(work.batch, 8, work.keys, 128) for _ in "kv"]


def from_pages(pool, table):
    return pool[table].flatten(1, 2).transpose(1, 2)


def paged(work):
    pages = work.batch * work.keys // PAGE
    table = torch.randperm(pages, device=DEVICE, dtype=torch.int32).view(work.batch, -1)
    pools = [normal(pages, PAGE, 8, 128) for _ in "kv"]
    return (lambda k, v, table: (from_pages(k, table), from_pages(v, table))), [*pools, table]


def quantised(dtype, dims, layout=contiguous):
    def make(work):
        stored, (k, v, *table) = [], layout(work)[1]
        for x in (k, v):
            scale = x.abs().amax(dims, keepdim=True).float() / (127 if dtype == torch.int8 else 448)
            stored += [((x / scale).round() if dtype == torch.int8 else x / scale).to(dtype), scale]

        def read(k, key_scale, v, value_scale, *table):
            parts = [from_pages(x, *table) if table else x for x in (k, key_scale, v, value_scale)]
            return [(codes.float() * scale).bfloat16() for codes, scale in (parts[:2], parts[2:])]

        return read, [*stored, *table]

    return make


def latent(work):
    return (lambda kv: (kv, kv[..., :LATENT])), [normal(work.batch, 1, work.keys, LATENT + ROTARY)]


def paged_latent(work):
    def read(pool, table):
        kv = from_pages(pool, table)
        return kv, kv[..., :LATENT]

    pages = work.batch * work.keys // PAGE
    table = torch.randperm(pages, device=DEVICE, dtype=torch.int32).view(work.batch, -1)
    return read, [normal(pages, PAGE, 1, LATENT + ROTARY), table]


def sparse_latent(fp8):
    """As DeepSeek-V3.2 serves it: each token reads slots of its own. In FP8, 128 features share a scale."""

    def read(rotary, codes, scales, chosen):
        values = codes[chosen]
        if fp8:
            values = (values.float().unflatten(-1, (-1, 128)) * scales[chosen][..., None]).flatten(-2).bfloat16()
        return torch.cat([values, rotary[chosen]], -1)[:, None], values[:, None]

    def make(work):
        codes, scales = normal(work.keys, LATENT), torch.rand(work.keys, LATENT // 128, device=DEVICE) + 0.5
        chosen = torch.randint(work.keys, (work.batch, work.read), device=DEVICE, dtype=torch.int32)
        return read, [normal(work.keys, ROTARY), codes.to(torch.float8_e4m3fn) if fp8 else codes, scales, chosen]

    return make


def top_keys(work):
    def read(k, v, chosen):
        return [x.gather(2, chosen[..., None].expand(-1, -1, -1, 128)) for x in (k, v)]

    return read, [*contiguous(work)[1], torch.rand(work.batch, 8, work.keys, device=DEVICE).topk(work.read).indices]


@dataclass(frozen=True)
class Step:
    name: str
    cache: Callable
    batch: int = 32
    keys: int = 4096
    heads: int = 32
    queries: int = 1
    read: int = 0  # keys, if not all
    unequal: bool = False
    group: str = "serving"

    def inputs(self):
        read, stored = self.cache(self)
        q = normal(self.batch, self.heads, self.queries, LATENT + ROTARY if "latent" in self.name else 128)
        shares = 0.88 ** torch.arange(self.batch, device=DEVICE)
        return read, (q, (shares * self.keys).long() + 1 if self.unequal else None, *stored)


STEPS = [
    Step("contiguous", contiguous),
    Step("paged", paged),
    Step("paged-unequal", paged, keys=16384, unequal=True),
    Step("fp8-per-tensor", quantised(torch.float8_e4m3fn, (0, 1, 2, 3))),
    Step("fp8-per-token", quantised(torch.float8_e4m3fn, 3)),
    Step("int8-per-token", quantised(torch.int8, 3)),
    Step("paged-fp8", quantised(torch.float8_e4m3fn, 3, paged)),
    Step("latent-16", latent, batch=64, heads=16),
    Step("latent-128", latent, batch=64, heads=128),
    Step("latent-128-paged", paged_latent, batch=64, heads=128),
    Step("latent-128-unequal", latent, keys=16384, heads=128, unequal=True),
    Step("sparse-latent", sparse_latent(fp8=False), batch=256, keys=524288, heads=128, read=2048),
    Step("sparse-latent-fp8", sparse_latent(fp8=True), batch=256, keys=524288, heads=128, read=2048),
    Step("dense-128k", contiguous, batch=8, keys=131072),
    Step("top-2048", top_keys, batch=8, keys=131072, read=2048),
    Step("prefill-contiguous", contiguous, batch=2, keys=8192, queries=1024),
    Step("prefill-paged", paged, batch=2, keys=8192, queries=1024),
    Step("prefill-paged-fp8", quantised(torch.float8_e4m3fn, 3, paged), batch=2, keys=8192, queries=1024),
]


def visible(lengths, keys):
    return torch.arange(keys, device=lengths.device) < lengths.view(-1, 1, 1, 1)


def plain(read):
    def program(q, lengths, *stored):
        k, v = read(*stored)
        scores = q.view(len(q), k.shape[1], -1, q.shape[3]) @ k.mT * q.shape[3] ** -0.5
        if lengths is not None:
            scores = scores.masked_fill(~visible(lengths, k.shape[2]), -torch.inf)
        return (scores.softmax(-1) @ v).view(*q.shape[:3], -1)

    return program


def contender(name, read, inputs):
    if name in ("Inductor", "fuseattn"):
        return torch.compile(plain(read), backend=name.lower(), dynamic=False, fullgraph=True)
    q, lengths, *stored = inputs
    keys, reader = read(*stored)[0].shape[2], torch.compile(read, dynamic=False)
    if name == "cuDNN":
        mask = None if lengths is None else visible(lengths, keys)
        attend = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(F.scaled_dot_product_attention)
        return lambda q, _, *stored: attend(q, *reader(*stored), mask, enable_gqa=True)
    ends = torch.full((len(q),), keys, device=DEVICE) if lengths is None else lengths
    blocks = create_block_mask(lambda b, h, i, j: j < ends[b], len(q), None, q.shape[2], keys, device=DEVICE)
    attend = torch.compile(flex_attention, dynamic=False)
    return lambda q, _, *stored: attend(q, *reader(*stored), block_mask=blocks, enable_gqa=True)


def run_once(step, name):
    read, inputs = step.inputs()
    contender(name, read, inputs)(*inputs)


def measure(step, names):
    torch.compiler.reset()
    read, inputs = step.inputs()
    # Other keys are chosen at each call, or a sparse step would find them all in the L2 cache.
    sets = [inputs, *((*inputs[:-1], (inputs[-1] + 97 * n) % step.keys) for n in range(1, 4) if step.read)]
    expected, calls, graphs = plain(read)(*inputs).float(), {}, {}
    for name in names:
        try:
            calls[name] = contender(name, read, inputs)
            if not (error := (calls[name](*inputs) - expected).norm() / expected.norm()) <= 2e-2:
                raise ValueError(f"{name} is off by {error:.3g} on {step.name}")
            graphs[name] = timing.captured(calls[name], sets)
        except Exception:
            if name == "fuseattn":
                traceback.print_exc()
    return timing.race(graphs, len(sets))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args, steps = timing.parse(parser, STEPS)
    timing.compile_ahead(args.jobs, run_once, [(step, name) for name in args.contenders for step in steps])
    timing.print_heading("microseconds a step", ["Cache", *args.contenders])
    for step in steps:
        times = {name: round(time, 1) for name, time in measure(step, args.contenders).items()}
        timing.print_row(step.name, *(str(times.get(name, "n/a")) for name in args.contenders))
        timing.save(args.results / "serving.json", step.name, {"microseconds": times})


if __name__ == "__main__":
    main()
