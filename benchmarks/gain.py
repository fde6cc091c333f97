"""Holds the decision to fuse against the GPU, on textbook attention whose scores are cheap to store.

Times are CUDA graph replays. The operands are contiguous, which spares Inductor its copies.
"""

import argparse
import functools
from dataclasses import dataclass

import timing
import torch

import forms
import fuseattn

CONTENDERS = {
    "Inductor": {},
    "fuseattn": {"backend": "fuseattn"},
    "strict": {"backend": "fuseattn", "options": {"strict": True}},
}


@dataclass(frozen=True)
class Site:
    group: str  # "bfloat16", "float32" or "tf32"
    shape: tuple[int, int, int, int, int]  # the batch, the heads, the queries, the keys and the head size
    is_causal: bool = False
    trains: bool = True

    @property
    def name(self):
        words = self.group, "x".join(map(str, self.shape)), "causal" * self.is_causal, "train" * self.trains
        return "-".join(filter(None, words))

    def operands(self):
        torch.set_float32_matmul_precision("high" if self.group == "tf32" else "highest")
        batch, heads, queries, keys, size = self.shape
        dtype = torch.bfloat16 if self.group == "bfloat16" else torch.float32
        return [torch.randn(batch, heads, n, size, dtype=dtype, device=timing.DEVICE) for n in (queries, keys, keys)]

    def program(self, q, k, v):
        return (forms.causal if self.is_causal else forms.dots)(q, k).softmax(-1) @ v


SITES = [
    Site("bfloat16", (6, 1, 2304, 2304, 512)),
    Site("bfloat16", (2, 8, 3072, 3072, 384), is_causal=True),
    Site("bfloat16", (96, 8, 96, 96, 256)),
    Site("bfloat16", (192, 8, 56, 56, 128)),
    Site("bfloat16", (2, 8, 24, 32768, 64)),
    Site("bfloat16", (48, 8, 1, 2048, 128)),
    Site("bfloat16", (8, 8, 4096, 48, 64)),
    Site("float32", (2, 8, 1536, 1536, 256), trains=False),
    Site("float32", (2, 8, 1536, 1536, 256)),
    Site("float32", (6, 12, 768, 768, 96)),
    Site("tf32", (2, 16, 2048, 2048, 128), trains=False),
    Site("tf32", (6, 12, 768, 768, 128)),
    Site("tf32", (4, 12, 1536, 1536, 64), is_causal=True),
]


def contender(site, name):
    return functools.partial(forms.step, site, torch.compile(site.program, dynamic=False, **CONTENDERS[name]))


def run_once(site, name):
    contender(site, name)(*site.operands())


def measure(site):
    torch.compiler.reset()
    args, calls = site.operands(), {name: contender(site, name) for name in CONTENDERS}
    expected = forms.step(site, site.program, *args)
    for name, call in calls.items():
        forms.check(call(*args), expected, f"{name} on {site.name}")
    (found,) = fuseattn.explain(site.program, *(x.detach().requires_grad_(site.trains) for x in args)).sites
    return found.fused, timing.race({name: timing.captured(call, [args]) for name, call in calls.items()})


def main():
    args, sites = timing.parse(argparse.ArgumentParser(description=__doc__), SITES)
    timing.compile_ahead(args.jobs, run_once, [(site, name) for name in CONTENDERS for site in sites])
    timing.print_heading("microseconds a call", ["Site", *CONTENDERS, "Verdict", "Inductor / fuseattn"])
    for site in sites:
        is_fused, times = measure(site)
        cells, ratio = (f"{time:.0f}" for time in times.values()), times["Inductor"] / times["fuseattn"]
        timing.print_row(site.name, *cells, "fused" if is_fused else "declined", f"{ratio:.2f}")
        timing.save(args.results / "gain.json", site.name, {"microseconds": times, "fused": is_fused})


if __name__ == "__main__":
    main()
