"""Times fuseattn beside its peers on one GPU, and prints a Markdown table: python benchmarks/attention.py [NAME ...].

Calls are timed as CUDA graph replays over input sets that together exceed the L2 cache. Contenders take turns in
random order, and the median round counts. One whose result is off from the plain program in float32 gets no time.
"""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import WORKLOADS

PEERS = ("Inductor", "cuDNN", "FlexAttention")
TOLERANCE = 2e-2
ROUNDS = 15
warnings.filterwarnings("ignore", module="torch")


def contender(name, work, extras):
    if name == "FlexAttention":
        return work.flex(extras)
    if name == "cuDNN":
        return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(work.sdpa(extras))
    return torch.compile(work.plain, backend=name.lower(), dynamic=False, fullgraph=True)


def compile_ahead(work, name):
    """Fills the compile caches, so that the GPU does not sit idle while one process compiles."""
    torch.compiler.reset()
    with contextlib.suppress(Exception):  # measure() meets the same failure
        inputs = work.inputs()
        contender(name, work, inputs[3])(*inputs)
    torch.cuda.empty_cache()


def microseconds(graph, repeats):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(repeats):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats


def race(graphs):
    """The order is shuffled because a power-hungry kernel slows the one after it."""
    repeats = {name: max(1, int(10_000 / microseconds(graph, 1))) for name, graph in graphs.items()}
    rounds = [
        {name: microseconds(graphs[name], repeats[name]) for name in random.sample(list(graphs), len(graphs))}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in graphs}


def measure(work):
    torch.compiler.reset()
    *operands, extras = first = work.inputs()
    copies = 1 + min(15, 400_000_000 // sum(t.nbytes for t in operands)) if work.group == "decode" else 2
    sets = [first, *((*work.inputs()[:3], extras) for _ in range(copies - 1))]
    wide = {name: t.float() if t.is_floating_point() else t for name, t in extras.items()}
    expected = work.plain(*(t.float() for t in operands), wide)
    calls, graphs = {}, {}
    for name in (*PEERS, "fuseattn"):
        torch.cuda.empty_cache()
        try:
            calls[name] = contender(name, work, extras)  # kept alive: a graph replays into its masks
            if not (error := (calls[name](*first) - expected).norm() / expected.norm()) <= TOLERANCE:
                raise ValueError(f"{name} is off by {error:.3g} on {work.name}")
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for inputs in sets:
                    calls[name](*inputs)
            graphs[name] = graph
        except Exception:
            if name == "fuseattn":
                raise
    return {name: time / copies for name, time in race(graphs).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="workloads, or the groups standard, variant and decode")
    parser.add_argument("--jobs", type=int, default=10, help="processes that compile ahead")
    args = parser.parse_args()
    if unknown := set(args.only) - {name for work in WORKLOADS for name in (work.name, work.group)}:
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    works = [work for work in WORKLOADS if not args.only or {work.name, work.group} & set(args.only)]
    with ProcessPoolExecutor(args.jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        for work in works:
            for name in ("Inductor", "FlexAttention", "fuseattn"):
                pool.submit(compile_ahead, work, name)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds a call\n")
    print("| Workload |", " | ".join(PEERS), "| fuseattn | Best peer / fuseattn |\n|---" + "|--:" * 5 + "|")
    for work in works:
        times = measure(work)
        cells = [f"{times[name]:.1f}" if name in times else "n/a" for name in (*PEERS, "fuseattn")]
        ratio = min(times[name] for name in PEERS if name in times) / times["fuseattn"]
        print(f"| {work.name} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
