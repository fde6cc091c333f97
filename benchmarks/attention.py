"""Times attention alone, by fuseattn and by its peers, and prints a Markdown table.

Calls are timed as CUDA graph replays over input sets that together exceed the L2 cache. A contender whose result is
off from the plain program in float32 gets no time. In training, a call is the forward and the backward pass, and the
gradients are checked too.
"""

import argparse
import functools
import os
import traceback
from dataclasses import replace

import flash
import timing
import torch
import torch.utils.deterministic
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import WORKLOADS

SDPA = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
}
COMPILED = ("Inductor", "FlashAttention-4", "FlexAttention", "fuseattn")
CONTENDERS = ("Inductor", *SDPA, *flash.INSTALLED, "FlexAttention", "fuseattn")
TOLERANCE = 2e-2
DROPOUT_TOLERANCE = 0.1  # a causal mask's first rows have few weights, so that chance averages out slowly


def contender(name, work, extras):
    if name == "FlexAttention":
        return work.flex(extras)
    if name in flash.INSTALLED:
        return flash.flash(name, work, extras)
    if name in SDPA:
        return sdpa_kernel(SDPA[name])(work.sdpa(extras))
    return torch.compile(work.plain, backend=name.lower(), dynamic=False, fullgraph=True)


def results(call, upstream, *inputs):
    """The result, and in training the gradients."""
    out = call(*inputs)
    if upstream is None:
        return [out]
    leaves = [t for t in (*inputs[:3], *inputs[3].values()) if t.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def upstream_for(work):
    shape = (work.batch, work.heads, work.n_q, work.dim_v or work.dim)
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) if work.trains else None


def set_deterministic(mode):
    torch.use_deterministic_algorithms(mode)
    torch.utils.deterministic.fill_uninitialized_memory = False  # or the fills would be timed too


def run_once(work, name):
    set_deterministic(work.deterministic)
    inputs = work.inputs()
    results(contender(name, work, inputs[3]), upstream_for(work), *inputs)


def distances(got, expected):
    return torch.stack([(a.float() - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)])


def widened(tensor):
    """A leaf of its own. One that led back to the input would tie that input's gradient to the default stream."""
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def measure(work, names, sustained=False):
    torch.compiler.reset()
    set_deterministic(False)
    sets, upstream = work.input_sets(), upstream_for(work)
    *operands, extras = sets[0]
    wide = [*map(widened, operands), {name: widened(t) for name, t in extras.items()}]
    expected = results(replace(work, dropout=0.0).plain, upstream, *wide)
    # Each contender drops other weights, but must end up as far from the undropped result as the plain program does.
    noise = distances(results(work.plain, upstream, *wide), expected) if work.dropout else 0
    tolerance = DROPOUT_TOLERANCE if work.dropout else TOLERANCE
    set_deterministic(work.deterministic)
    calls, graphs = {}, {}
    for name in names:
        torch.cuda.empty_cache()
        try:
            # Kept alive: a graph replays into its masks.
            calls[name] = functools.partial(results, contender(name, work, extras), upstream)
            if not (error := (distances(calls[name](*sets[0]), expected) - noise).abs().max()) <= tolerance:
                raise ValueError(f"{name} is off by {error:.3g} on {work.name}")
            graphs[name] = timing.captured(calls[name], sets)
        except Exception:
            if name == "fuseattn":
                traceback.print_exc()
    return timing.race(graphs, len(sets), **({"turn": 500_000, "rounds": 3} if sustained else {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--deterministic", action="store_true", help="under torch.use_deterministic_algorithms")
    parser.add_argument("--sustained", action="store_true", help="in turns of half a second, at the power limit")
    args, works = timing.parse(parser, WORKLOADS)
    names, path, failed = args.contenders, args.results / "attention.json", []
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        works, path = [replace(work, deterministic=True) for work in works], path.with_stem("deterministic")
    path = path.with_stem(f"{path.stem}_sustained") if args.sustained else path
    timing.compile_ahead(args.jobs, run_once, [(work, name) for name in COMPILED if name in names for work in works])
    timing.print_heading("microseconds a call", ["Workload", *names, "Best peer / fuseattn"])
    for work in works:
        times = measure(work, names, args.sustained)
        peers = [time for name, time in times.items() if name != "fuseattn"]
        ratio = f"{min(peers) / times['fuseattn']:.2f}" if peers and "fuseattn" in times else "n/a"
        timing.print_row(work.name, *(f"{times[n]:.1f}" if n in times else "n/a" for n in names), ratio)
        if "fuseattn" in times:
            rounded = {name: round(time, 3) for name, time in times.items()}
            timing.save(path, work.name, {"group": work.group, "microseconds": rounded})
        elif "fuseattn" in names:
            failed.append(work.name)
    if failed:
        raise SystemExit(f"fuseattn failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
