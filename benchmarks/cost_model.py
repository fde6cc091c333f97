"""Holds the cost model against the GPU, and prints a Markdown table.

For each workload it races the chosen plan against the other variant and other split counts, and against the next
best tiles. Nsight Compute, if `ncu` is installed, counts the bytes that cross HBM.
"""

import argparse
import csv
import shutil
import statistics
import subprocess
import sys

import timing
import torch
from plans import attention_of, configured, fused
from workloads import WORKLOADS

from fuseattn.cost.problem import ceil_div
from fuseattn.kernels.portable.decode.config import MAX_SPLITS

MAIN_KERNELS = ("fuseattn_hopper_prefill", "fuseattn_prefill", "fuseattn_decode")


def rivals(attention):
    """The chosen plan, those of another variant or split count, and those with other tiles."""
    chosen, *rest = attention.plans()
    variants = list(attention.plans("prefill" if chosen.family.variant == "decode" else "decode")[:1])
    alike = [plan for plan in rest if plan.family is chosen.family]
    if chosen.family.variant == "prefill":
        return chosen, variants, alike[:2]
    splits, most = chosen.config.splits, min(MAX_SPLITS, ceil_div(attention.problem.keys, chosen.config.keys))
    counts = ({1, splits // 2, splits * 2, splits * 4} | {plan.config.splits for plan in alike}) - {splits}
    return chosen, variants + [configured(chosen, splits=n, stream_k=0) for n in sorted(counts) if 0 < n <= most], []


def graphs_of(work):
    attention = attention_of(work)
    chosen, variants, tiles = plans = rivals(attention)
    return attention, plans, {plan: attention.graph(plan) for plan in (chosen, *variants, *tiles)}


def measure(work):
    attention, (chosen, variants, tiles), graphs = graphs_of(work)
    times = timing.race(graphs, len(attention.calls), turn=3000)
    return {
        "predicted_microseconds": round(attention.site.predicted_seconds * 1e6, 1),
        "microseconds": round(times[chosen], 1),
        "over_best_variant": round(times[chosen] / min(times[plan] for plan in (chosen, *variants)), 3),
        "over_best_tiles": round(times[chosen] / min(times[plan] for plan in (chosen, *tiles)), 3),
        "predicted_bytes": attention.site.hbm_bytes_after,
        "bound": attention.site.masked_by_data,
    }


def run_under_ncu(works):
    for work in works:
        function = fused(work, inputs := work.inputs())[0]
        with torch.no_grad(), torch.cuda.profiler.profile():
            function(*inputs)
            torch.cuda.synchronize()


def counted_bytes(works):
    """Read and written by each workload's kernels, from an empty L2 cache."""
    if not shutil.which("ncu"):
        return [None] * len(works)
    command = ["ncu", "--csv", "--print-units", "base", "--clock-control", "none", "--profile-from-start", "off"]
    command += ["--kernel-name", "regex:fuseattn", "--metrics", "dram__bytes.sum"]
    command += [sys.executable, __file__, "--under-ncu", *(work.name for work in works)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    totals, schedule = [], 0
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        name, count = row["Kernel Name"], int(float(row["Metric Value"].replace(",", "")))
        if name in MAIN_KERNELS:
            totals, schedule = [*totals, schedule + count], 0
        elif name == "fuseattn_merge":
            totals[-1] += count
        else:
            schedule += count
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--under-ncu", action="store_true", help=argparse.SUPPRESS)
    args, works = timing.parse(parser, [work for work in WORKLOADS if "untuned" not in work.group and not work.trains])
    if args.under_ncu:
        return run_under_ncu(works)
    timing.compile_ahead(args.jobs, graphs_of, [(work,) for work in works])
    rows = {work.name: measure(work) for work in works}
    for name, row in rows.items():  # now, in case ncu lacks the right to read the counters
        timing.save(args.results / "cost_model.json", name, row)
    columns = ["Workload", "Predicted µs", "Measured µs", "Variant and splits", "Tiles", "Predicted MB", "Counted MB"]
    timing.print_heading("the chosen plan's time over the best of its rivals", columns)
    for (name, row), count in zip(rows.items(), counted_bytes(works), strict=True):
        timing.save(args.results / "cost_model.json", name, row | {"bytes": count})
        most = "≤ " * row["bound"]
        times = f"{most}{row['predicted_microseconds']:.1f}", f"{row['microseconds']:.1f}"
        sizes = f"{most}{row['predicted_bytes'] / 1e6:.0f}", f"{count / 1e6:.0f}" if count else "n/a"
        timing.print_row(name, *times, f"{row['over_best_variant']:.2f}", f"{row['over_best_tiles']:.2f}", *sizes)
    errors = [abs(row["predicted_microseconds"] / row["microseconds"] - 1) for row in rows.values()]
    print(f"\nThe median error of the predicted time is {statistics.median(errors):.0%}.")


if __name__ == "__main__":
    main()
