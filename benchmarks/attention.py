"""Times attention alone, by fuseattn and by its peers, and prints a Markdown table.

Calls are timed as CUDA graph replays over input sets that together exceed the L2 cache. A contender whose result is
off from the plain program in float32 gets no time.
"""

import argparse

import timing
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import WORKLOADS

SDPA = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
}
COMPILED = ("Inductor", "FlexAttention", "fuseattn")
CONTENDERS = ("Inductor", *SDPA, "FlexAttention", "fuseattn")
TOLERANCE = 2e-2


def contender(name, work, extras):
    if name == "FlexAttention":
        return work.flex(extras)
    if name in SDPA:
        return sdpa_kernel(SDPA[name])(work.sdpa(extras))
    return torch.compile(work.plain, backend=name.lower(), dynamic=False, fullgraph=True)


def run_once(work, name):
    inputs = work.inputs()
    contender(name, work, inputs[3])(*inputs)


def measure(work):
    torch.compiler.reset()
    sets = work.input_sets()
    *operands, extras = sets[0]
    wide = {name: t.float() if t.is_floating_point() else t for name, t in extras.items()}
    expected = work.plain(*(t.float() for t in operands), wide)
    calls, graphs = {}, {}
    for name in CONTENDERS:
        torch.cuda.empty_cache()
        try:
            calls[name] = contender(name, work, extras)  # kept alive: a graph replays into its masks
            if not (error := (calls[name](*sets[0]) - expected).norm() / expected.norm()) <= TOLERANCE:
                raise ValueError(f"{name} is off by {error:.3g} on {work.name}")
            graphs[name] = timing.captured(calls[name], sets)
        except Exception:
            if name == "fuseattn":
                raise
    return timing.race(graphs, len(sets))


def main():
    args, works = timing.parse(argparse.ArgumentParser(description=__doc__), WORKLOADS)
    timing.compile_ahead(args.jobs, run_once, [(work, name) for name in COMPILED for work in works])
    timing.print_heading("microseconds a call", ["Workload", *CONTENDERS, "Best peer / fuseattn"])
    for work in works:
        times = measure(work)
        ratio = min(time for name, time in times.items() if name != "fuseattn") / times["fuseattn"]
        timing.print_row(work.name, *(f"{times[n]:.1f}" if n in times else "n/a" for n in CONTENDERS), f"{ratio:.2f}")
        rounded = {name: round(time, 3) for name, time in times.items()}
        timing.save(args.results / "attention.json", work.name, {"group": work.group, "microseconds": rounded})


if __name__ == "__main__":
    main()
