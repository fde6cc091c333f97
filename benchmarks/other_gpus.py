"""Times the kernels of other GPUs on an H100, beside torch's FlashAttention-2, and prints a Markdown table.

With Hopper's matmuls turned off, Triton compiles what it would for Ampere and Ada, and that peer is such code too.
"""

import argparse
import functools
import itertools
import os
import warnings
from dataclasses import replace

import attention
import timing
import torch
from workloads import WORKLOADS

import fuseattn
from fuseattn.cost.gpus import GPUS
from fuseattn.kernels import devices
from fuseattn.kernels.backward.config import Tiling
from fuseattn.runtime import dispatch
from fuseattn.runtime.compiler import Compiler
from fuseattn.runtime.families import of_families

NAMES = ("dense-d64-4k", "causal-gqa-d128-4k", "train-dense-d64-2k", "train-causal-gqa-4k")
PEER = "FlashAttention-2"
SIDES = [(128, 128), (128, 64), (128, 32), (64, 128), (64, 64), (64, 32)]
TILINGS = [Tiling(*sides, warps, stages) for sides, warps, stages in itertools.product(SIDES, (4, 8), (2, 3))]


class StandIn(Compiler):
    """Refuses a kernel that the GPU which it stands for could not load."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def load(self, compiled, step):
        if compiled.metadata.shared > self.gpu.shared_bytes or "wgmma" in compiled.asm["ptx"]:
            raise ValueError(f"{step.name} would not run on the {self.gpu.name}")
        return super().load(compiled, step)


def select(family, changes, plans):
    best = of_families([family])(plans)[:1]
    is_changed = best and all(hasattr(best[0].config, name) for name in changes)
    return [replace(best[0], config=replace(best[0].config, **changes))] if is_changed else best


def held_to(gpu_name, family, changes):
    """A context in which calls take the family's best plan, with these changes to its configuration."""
    selection = functools.partial(select, family, changes)
    if gpu_name not in GPUS:
        return dispatch.using(dispatch.Dispatcher(select=selection))
    gpu = replace(devices.gpu_of(torch.device("cuda")), shared_bytes=GPUS[gpu_name].shared_bytes)
    return dispatch.using(dispatch.Dispatcher(lambda _: gpu, select=selection, compiler=StandIn(GPUS[gpu_name])))


def run_once(work, *held):
    with held_to(*held):
        attention.run_once(work, "fuseattn")


def trials_of(work, args):
    """Pairs of a family and changes. A sweep in training changes one backward kernel at a time."""
    if args.gpu == "Blackwell":
        return [
            ("portable", {}),
            ("blackwell", {}),
            ("blackwell", {"polynomial": False}),
            ("blackwell", {"lazy": False}),
        ]
    forward = [{"rows": x.owned, "keys": x.step, "warps": x.warps, "stages": x.stages} for x in TILINGS]
    swept = [{kernel: x} for kernel in ("dk_dv", "dq") for x in TILINGS] if work.trains else [{"lazy": False}, *forward]
    return [("portable", changes) for changes in [{}, *swept * args.sweep]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gpu", choices=("A100", "L4", "Blackwell"), default="A100", help="the last keeps Hopper's matmuls"
    )
    parser.add_argument("--sweep", action="store_true", help="time other tiles, warps and stages too")
    args, works = timing.parse(parser, [work for work in WORKLOADS if work.name in NAMES])
    if args.gpu in GPUS:
        os.environ["DISABLE_MMA_V3"] = "1"
    trials = [
        (work, *trial) for work in works if args.gpu in GPUS or not work.trains for trial in trials_of(work, args)
    ]
    timing.compile_ahead(args.jobs, run_once, [(work, args.gpu, *trial) for work, *trial in trials])
    timing.print_heading(
        f"as {args.gpu}; microseconds a call", ["Workload", "Plan", PEER, "fuseattn", "Peer / fuseattn"]
    )
    warnings.simplefilter("error", fuseattn.FallbackWarning)  # or another kernel would be timed in a trial's name
    for work, family, changes in trials:
        with held_to(args.gpu, family, changes):
            times = attention.measure(work, [PEER, "fuseattn"])
        plan = " ".join([family, *(f"{name}={value}" for name, value in changes.items())])
        if "fuseattn" in times:
            peer, ours = times[PEER], times["fuseattn"]
            timing.print_row(work.name, plan, f"{peer:.1f}", f"{ours:.1f}", f"{peer / ours:.2f}")
            timing.save(args.results / "other_gpus.json", f"{args.gpu} {work.name} {plan}", {"microseconds": times})
        elif not changes:
            raise SystemExit(f"the {family} family failed on {work.name}")


if __name__ == "__main__":
    main()
