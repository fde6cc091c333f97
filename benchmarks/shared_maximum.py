"""Times decode beside FlashDecoding++'s idea, a fixed maximum for all tiles and splits, and prints a Markdown table.

The variant checks for no overflow, so its gain is the most that one with an exact fallback could have.
"""

import argparse
from unittest import mock

import timing
import triton
import triton.language as tl
from plans import attention_of
from softmax import renamed_constants
from workloads import WORKLOADS

from fuseattn.kernels.codegen import generated
from fuseattn.kernels.common import softmax
from fuseattn.kernels.common.softmax import weights_below


@triton.jit
def step_from_zero(scores, row_max, site: tl.constexpr, MASKED: tl.constexpr):
    zero = tl.zeros(row_max.shape, tl.float32)
    return weights_below(scores, zero, site, MASKED), zero + 1, zero


def graphs_of(work):
    attention = attention_of(work)
    plan = attention.plans()[0]
    graphs = {"Running maximum": attention.graph(plan)}
    expected = attention.calls[0].out.float()
    with (
        mock.patch.object(softmax, "weigh", step_from_zero),
        mock.patch.object(generated, "constants", renamed_constants),
    ):
        graphs["Shared maximum"] = attention.graph(plan)
    if not 0 < (attention.calls[0].out - expected).norm() / expected.norm() < 1e-2:
        raise ValueError(f"the shared maximum is wrong or unused on {work.name}")
    return attention, graphs


def main():
    choices = [work for work in WORKLOADS if work.group == "decode"]
    args, works = timing.parse(argparse.ArgumentParser(description=__doc__), choices)
    timing.compile_ahead(min(args.jobs, len(works)), graphs_of, [(work,) for work in works])
    timing.print_heading("microseconds a call", ["Workload", "Running maximum", "Shared maximum"])
    for work in works:
        attention, graphs = graphs_of(work)
        times = {name: round(time, 1) for name, time in timing.race(graphs, len(attention.calls)).items()}
        timing.print_row(work.name, *(f"{time:.1f}" for time in times.values()))
        timing.save(args.results / "shared_maximum.json", work.name, {"microseconds": times})


if __name__ == "__main__":
    main()
