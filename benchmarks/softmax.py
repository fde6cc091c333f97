"""Times the Hopper kernel's softmax beside two others, and prints a Markdown table.

One seeks the row maxima and rescales at every tile. The other takes a share of its exponentials from a polynomial, as
FlashAttention-4 does, to relieve the special-function units.
"""

import argparse
import contextlib
from unittest import mock

import timing
import triton
import triton.language as tl
from plans import attention_of, configured
from workloads import WORKLOADS

from fuseattn.kernels.codegen import generated
from fuseattn.kernels.common import softmax

NAMES = ("dense-d64-4k", "dense-d128-4k", "causal-gqa-d128-4k", "bias-1k")
# Of eight exponentials, the first is a cubic in the fraction, shifted by the whole part.
CODE = tl.constexpr(
    "{ .reg .f32 x, whole, part, y; .reg .b32 shift, bits;"
    "max.f32 x, $8, -127.0; add.rm.f32 whole, x, 12582912.0; sub.f32 part, whole, 12582912.0; sub.f32 part, x, part;"
    "fma.rn.f32 y, part, 0.0771191, 0.2275644; fma.rn.f32 y, y, part, 0.6951461; fma.rn.f32 y, y, part, 1.0;"
    "mov.b32 shift, whole; mov.b32 bits, y; shl.b32 shift, shift, 23; add.s32 bits, bits, shift; mov.b32 $0, bits; }"
    + "".join(f"ex2.approx.ftz.f32 ${n}, ${8 + n};" for n in range(1, 8))
)
OPERANDS = tl.constexpr(",".join(["=&f"] * 8 + ["f"] * 8))


@triton.jit
def partly_by_polynomial(exponents):
    return tl.inline_asm_elementwise(CODE, OPERANDS, [exponents], tl.float32, True, 8)


def renamed_constants(fields):
    """So that Triton takes the kernel for another one."""
    constants = generated._Constants(fields)
    constants._name += " changed"
    return constants


@contextlib.contextmanager
def with_polynomial():
    with (
        mock.patch.object(softmax, "powers_of_two", partly_by_polynomial),
        mock.patch.object(generated, "constants", renamed_constants),
    ):
        yield


def graphs_of(work):
    attention = attention_of(work)
    plan = attention.plans()[0]
    graphs = {"Every tile": attention.graph(configured(plan, lazy=False)), "Lazy": attention.graph(plan)}
    expected = attention.calls[0].out.float()
    with with_polynomial():
        graphs["Lazy, polynomial"] = attention.graph(plan)
    if not 0 < (attention.calls[0].out - expected).norm() / expected.norm() < 1e-2:
        raise ValueError(f"the polynomial is wrong or unused on {work.name}")
    return attention, graphs


def main():
    choices = [work for work in WORKLOADS if work.name in NAMES]
    args, works = timing.parse(argparse.ArgumentParser(description=__doc__), choices)
    timing.compile_ahead(min(args.jobs, len(works)), graphs_of, [(work,) for work in works])
    timing.print_heading("microseconds a call", ["Workload", "Every tile", "Lazy", "Lazy, polynomial"])
    for work in works:
        attention, graphs = graphs_of(work)
        times = {name: round(time, 1) for name, time in timing.race(graphs, len(attention.calls)).items()}
        timing.print_row(work.name, *(f"{time:.1f}" for time in times.values()))
        timing.save(args.results / "softmax.json", work.name, {"microseconds": times})


if __name__ == "__main__":
    main()
