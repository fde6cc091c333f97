"""Generated code against torch, operator by operator: on a GPU, or in Triton's interpreter."""

import contextlib

import pytest
import torch
from hypothesis import given

import arithmetic
from arithmetic import CASES, INPUTS, SIDE, assert_none, few_examples, floats, integers, mismatch
from fuseattn.ir.expr import find
from fuseattn.kernels.codegen.captured import Signature
from fuseattn.kernels.codegen.contract import Source
from fuseattn.kernels.codegen.printer import Printer
from fuseattn.kernels.devices import INTERPRETING

triton = pytest.importorskip("triton")
tl = triton.language
generated = pytest.importorskip("fuseattn.kernels.codegen.generated")

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
DEVICE = "cpu" if INTERPRETING else "cuda"
GROUPS = 8
SIGNATURE = Signature(0, tuple(0 if role == "scalar" else 2 for _, role in INPUTS))


@triton.jit
def apply_all(reals, wholes, captured, site: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    query = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.arange(0, COLUMNS)[None, :]
    site.store_all(reals + query * COLUMNS + key, wholes + query * COLUMNS + key, query, key, captured)


def functions_of(exprs):
    """Approximations are allowed, as beside 16-bit operands, but must not reach what reads no dot product."""
    printer = Printer(SIGNATURE, approximate=True, in_range=["query", "key"])
    for n, expr in enumerate(exprs):
        buffer = "reals" if expr.dtype.is_float else "wholes"
        result = printer.name(expr)
        printer.lines.append(f"tl.store({buffer} + {n * SIDE * SIDE}, {result})")
    return generated.from_source(Source(printer.function("store_all", "reals, wholes, query, key", "key"), None))


def launched(exprs, inputs):
    reals, wholes = (torch.empty(len(exprs), SIDE, SIDE, dtype=t, device=DEVICE) for t in (torch.float32, torch.int64))
    rows = SIDE if INTERPRETING else 2  # one element a thread, which compiles fastest
    captured = (SIDE, SIDE, 1, *(part for tensor in inputs for part in (tensor, *tensor.stride())))
    with pytest.importorskip("fuseattn.runtime.interpreter").running() if INTERPRETING else contextlib.nullcontext():
        apply_all[(SIDE // rows,)](reals, wholes, captured, functions_of(exprs), rows, SIDE)
    return [(reals if expr.dtype.is_float else wholes)[n] for n, expr in enumerate(exprs)]


def flushed_by_pow(case, expr, inputs):
    """libdevice's `pow`, as Triton links it, takes a subnormal argument for zero."""
    if INTERPRETING or not find(expr, lambda part: part.op == "pow"):
        return None
    magnitudes = torch.stack([inputs[slot].float().abs() for slot in case.slots])
    return ((magnitudes > 0) & (magnitudes < torch.finfo(torch.float32).tiny)).any(0)


def check(cases, inputs):
    results = launched(list(cases.values()), inputs)
    assert_none(
        mismatch(case, got, inputs, flushed_by_pow(case, expr, inputs))
        for (case, expr), got in zip(cases.items(), results, strict=True)
    )


@few_examples
@given(floats, integers)
def test_the_rows_of_the_table(floats, integers):
    check(arithmetic.table_rows(), arithmetic.inputs_from(floats, integers, DEVICE))


@pytest.mark.parametrize("group", range(GROUPS))
@few_examples
@given(floats, integers)
def test_aten_operators(group, floats, integers):
    size = -(-len(CASES) // GROUPS)
    cases = arithmetic.lifted_cases(CASES[group * size : (group + 1) * size], DEVICE)
    check(cases, arithmetic.inputs_from(floats, integers, DEVICE))
