"""Times FP8 prefill, quantisation included, and measures its error. It prints two Markdown tables."""

import argparse
import functools

import flash
import timing
import torch
from attention import contender
from workloads import Workload

ROWS = [
    Workload("causal-d128-16k", "fp8", 1, 16, 16, 16384, 16384, 128, "causal"),
    Workload("dense-d128-16k", "fp8", 1, 16, 16, 16384, 16384, 128),
    Workload("causal-gqa-d128-4k", "fp8", 2, 32, 8, 4096, 4096, 128, "causal"),
    Workload("causal-d128-1k", "fp8", 16, 16, 16, 1024, 1024, 128, "causal"),
]
NAMES = ("cuDNN", "fuseattn", "fuseattn, FP8")
FLASH = "FlashAttention-3"
E4M3 = torch.float8_e4m3fn


def fused(program, fp8):
    return torch.compile(program, backend="fuseattn", dynamic=False, fullgraph=True, options={"fp8_prefill": fp8})


def call_of(work, name):
    return contender(name, work, {}) if name == "cuDNN" else fused(work.plain, name.endswith("FP8"))


def run_once(work, name):
    call_of(work, name)(*work.inputs())


def times_of(work):
    torch.compiler.reset()
    sets, calls = work.input_sets(), {name: call_of(work, name) for name in NAMES}
    expected, *others = (call(*sets[0]).float() for call in calls.values())
    if not all((other - expected).norm() / expected.norm() < 0.08 for other in others):
        raise ValueError(f"fuseattn is wrong on {work.name}")
    graphs = {name: timing.captured(call, sets) for name, call in calls.items()}
    if FLASH in flash.INSTALLED:  # on operands that are quantised outside the timed call
        call, narrow = flash.flash(FLASH, work, {}), [(*(x.to(E4M3) for x in inputs[:3]), {}) for inputs in sets]
        if not (call(*narrow[0]).float() - expected).norm() / expected.norm() < 0.08:
            raise ValueError(f"{FLASH} is wrong on {work.name}")
        graphs[f"{FLASH}, FP8"] = timing.captured(call, narrow)
    return timing.race(graphs, len(sets))


def plain(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def rounded(x):
    scale = x.abs().max() / 448
    return (x / scale).to(E4M3).float() * scale


def with_a_scale_for_each_tensor(q, k, v):
    """At its best: the weights use FP8's whole range below each row's maximum, and the sums are float32."""
    scores = rounded(q) @ rounded(k).mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return rounded(weights) @ rounded(v) / weights.sum(-1, keepdim=True)


def normal():
    return torch.randn(1, 4, 16384, 128, device="cuda")


def with_rare_outliers():
    """FlashAttention-3's test: one element in a thousand has ten times the deviation added."""
    return [normal() + 10 * normal() * (torch.rand_like(normal()) < 0.001) for _ in "qkv"]


def with_loud_features():
    q, k, v = (normal() for _ in "qkv")
    q[..., :2] *= 5
    k[..., :2] *= 5
    return q, k, v


INPUTS = {
    "Normal": lambda: [normal() for _ in "qkv"],
    "Rare outliers": with_rare_outliers,
    "Two loud features": with_loud_features,
}


def errors_of(make):
    torch.manual_seed(0)
    operands = [x.bfloat16() for x in make()]
    wide = [x.float() for x in operands]
    results = {
        "Eager, bfloat16": functools.partial(plain, *operands),
        "fuseattn": functools.partial(fused(plain, False), *operands),
        "fuseattn, FP8": functools.partial(fused(plain, True), *operands),
        "FP8 per tensor": functools.partial(with_a_scale_for_each_tensor, *wide),
    }
    expected = plain(*wide)
    return {name: float((result() - expected).norm() / expected.norm()) for name, result in results.items()}


def main():
    args, works = timing.parse(argparse.ArgumentParser(description=__doc__), ROWS)
    timing.compile_ahead(args.jobs, run_once, [(work, name) for name in NAMES[1:] for work in works])
    peers = [f"{FLASH}, FP8"] * (FLASH in flash.INSTALLED)
    timing.print_heading("microseconds a call", ["Workload", *NAMES, *peers, "Best peer / FP8"])
    for work in works:
        times = {name: round(time, 1) for name, time in times_of(work).items()}
        best = min(times[name] for name in ("cuDNN", *peers))
        timing.print_row(work.name, *map(str, times.values()), f"{best / times['fuseattn, FP8']:.2f}")
        timing.save(args.results / "fp8.json", work.name, {"microseconds": times})
    torch.compiler.reset()
    errors = {name: errors_of(make) for name, make in INPUTS.items()}
    print()
    timing.print_heading("relative error against float32", ["Inputs", *errors["Normal"]])
    for name, row in errors.items():
        timing.print_row(name, *(f"{error:.2%}" for error in row.values()))
        timing.save(args.results / "fp8.json", name, {"errors": row})


if __name__ == "__main__":
    main()
