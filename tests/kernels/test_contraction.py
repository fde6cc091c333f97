"""Masks keep eager's roundings in the compiled kernels, and the arithmetic on scores stays contracted."""

import math
import re
import struct

import pytest
import torch

from dispatchers import forcing, of
from forms import FORMS, attention
from fuseattn.cost.gpus import GPUS
from support import assert_fuses, assert_trains, qkv

cross = pytest.importorskip("cross", reason="needs Triton")
STEP = 0.1
(STEP_BITS,) = struct.unpack("I", struct.pack("f", STEP))
STEP_IN_PTX = {f"0f{STEP_BITS:08X}", str(STEP_BITS)}


def window_of_times(s, i, j):
    """With one rounding, the gap on the diagonal is the product's rounding error, and as often negative as not."""
    gap = i * STEP - j * STEP
    return s.masked_fill((gap < 0) | (gap > 0.55), -math.inf)


def products_with_the_step(kernel):
    """The PTX instructions that read the constant."""
    code = [line.replace(",", " ").replace(";", " ").split() for line in kernel.asm["ptx"].splitlines()]
    moves = [words for words in code if STEP_IN_PTX.intersection(words) and words[0].startswith("mov")]
    holders = STEP_IN_PTX | {words[1] for words in moves}
    return {words[0] for words in code if words not in moves and not holders.isdisjoint(words[2:])}


@pytest.mark.parametrize(
    "gpu, size, names",
    [
        ("H100", 128, {"classify_tiles", "hopper_prefill", "hopper_backward"}),
        ("A100", 32, {"classify_tiles", "prefill", "backward_keys", "backward_queries"}),
    ],
)
def test_a_product_in_a_mask_is_rounded_by_itself(gpu, size, names):
    args = [torch.empty(2, 16, 2048, size, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    kernels = cross.kernels_of(attention(window_of_times), args, GPUS[gpu])
    masking = {kernel.name.removeprefix("fuseattn_"): kernel for kernel in kernels if products_with_the_step(kernel)}
    assert names <= masking.keys()
    for name, kernel in masking.items():
        assert products_with_the_step(kernel) == {"mul.rn.f32"}, name
        assert not any(re.match(r"(@\S+ )?FFMA.*0\.1000000", line) for line in cross.instructions(kernel)), name


def every_exact_instruction(s, i, j, widths):
    """On scalars, rows, columns and tiles, which in Gluon have layouts of their own."""
    width = (widths[:, None, None] * (j + i)).sqrt().rsqrt().exp2() + widths[0] * (j * STEP).floor()
    gap = torch.add(i.float(), j.float(), alpha=0.3)
    return s.masked_fill(torch.lerp(gap, width, 0.75).ceil().long() % 7 == width.int(), -math.inf)


def test_hopper_takes_the_exact_instructions():
    args = [torch.empty(2, 16, 2048, 64, dtype=torch.bfloat16) for _ in "qkv"]
    with forcing(of("hopper")):
        kernel = cross.kernels_of(attention(every_exact_instruction), (*args, torch.rand(16)), GPUS["H100"])[-1]
    assert kernel.name == "fuseattn_hopper_prefill"
    wanted = {"sqrt.rn.f32", "cvt.rmi.f32.f32", "cvt.rpi.f32.f32", "rsqrt.approx.f32", "ex2.approx.f32", "add.rn.f32"}
    assert wanted | {"cvt.rzi.s64.f32", "cvt.rzi.s32.f32"} <= set(kernel.asm["ptx"].split())


def test_a_sum_with_a_bfloat16_is_rounded_to_float16_only_afterwards():
    def hide(s, i, j, narrow, wide):
        return s.masked_fill(narrow.clone().add_(wide) > 0, -math.inf)

    args = [torch.empty(2, 4, 128, 32, dtype=torch.float16) for _ in "qkv"]
    masks = (torch.empty(128, 128, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    (kernel,) = cross.kernels_of(attention(hide), (*args, *masks), GPUS["A100"])
    assert "cvt.f32.bf16" in kernel.asm["ptx"] and not re.search(r"\badd(\.rn)?\.f16", kernel.asm["ptx"])


def test_alibi_shares_the_rounding_of_the_score():
    q, k, v = (torch.empty(2, 16, 2048, 32, dtype=torch.bfloat16) for _ in "qkv")
    program, slopes = FORMS["alibi"](q, k)
    (kernel,) = cross.kernels_of(program, (q, k, v, *slopes), GPUS["A100"])
    assert not re.search(r"(mul|add|sub)\.rn\.f32", kernel.asm["ptx"])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel, queries", [("portable", 640), ("decode", 8), ("hopper", 640)])
def test_a_window_of_float_times_keeps_its_diagonal(kernel, queries):
    if kernel == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("sm_90")
    with forcing(of(kernel)) as launched:
        assert_fuses(attention(window_of_times), *qkv(queries, 640, size=64, dtype=torch.float16, device="cuda"))
    assert launched


@pytest.mark.gpu
def test_the_backward_pass_sees_the_same_window():
    assert_trains(attention(window_of_times), *qkv(640, size=64, dtype=torch.float16, device="cuda"))
