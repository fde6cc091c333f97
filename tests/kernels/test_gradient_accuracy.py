"""Gradients where a rounding is magnified: on a GPU, or in Triton's interpreter as test_interpreter.py runs it."""

import functools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import support
from dispatchers import changed, forcing, forcing_backward, of
from forms import FORMS, attend, attention
from fuseattn.ir.text import parse_spec
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.kernels.launch_plan import LaunchPlan, TorchStep, WholeCall
from fuseattn.kernels.portable.prefill.family import PORTABLE
from fuseattn.kernels.reference import forward as blockwise
from fuseattn.passes import planning
from support import Recording, gradients, qkv

pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
DEVICE, HALF = ("cpu", torch.float16) if INTERPRETING else ("cuda", torch.bfloat16)
on_hopper = pytest.mark.skipif(INTERPRETING or not support.HAS_HOPPER, reason="sm_90")
on_a_gpu = pytest.mark.skipif(INTERPRETING, reason="needs a CUDA device")
HOPPER = pytest.param("hopper", marks=on_hopper)


def errors(function, program, args):
    """Of the result and of the gradients of Q, K and V, against float64."""
    found = gradients(function, args), gradients(program, [x.double() if x.is_floating_point() else x for x in args])
    got, exact = ([results[0], *inputs[:3]] for results, inputs in found)
    return torch.stack([(have.double() - want).norm() / want.norm() for have, want in zip(got, exact, strict=True)])


def fused_errors(program, args, kernel):
    backend = Recording()
    wanted = {"split": of("decode", lambda config: config.splits > 1)}.get(kernel)
    with forcing(wanted or (of(kernel))), forcing_backward(kernel):
        found = errors(torch.compile(program, backend=backend, dynamic=False), program, args)
    assert [site.fused for site in backend.sites] == [True]
    return found, parse_spec(backend.calls("trainable_attention")[0].args[5])


def beside_a_sink(length, size, dtype, height=14):
    """The first key takes nearly all the weight and has a small value, as in trained models."""
    q, k, v = qkv(length, batch=1 if INTERPRETING else 2, heads=1 if INTERPRETING else 8, size=size, device=DEVICE)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0, 0], v[:, :, 0] = height * size**0.5 / 8, v[:, :, 0] * 0.02
    return q.to(dtype), k.to(dtype), v.to(dtype)


def in_float32_softmax(q, k, v):
    i, j = support.positions(q, k)
    masked = support.scores(q, k).masked_fill(j > i, -math.inf)
    return masked.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(v.dtype) @ v


@pytest.mark.parametrize(
    "kernel, size, dtype",
    [
        ("portable", 24, torch.float16),
        ("split", 64, HALF),
        *(pytest.param("hopper", *case, marks=on_hopper) for case in ((128, HALF), (80, torch.float16), (256, HALF))),
    ],
)
def test_with_the_residual_a_sink_costs_no_more_than_in_eager(kernel, size, dtype, monkeypatch):
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: True)
    args = beside_a_sink(150 if INTERPRETING else 1000, size, dtype, height=12 if dtype == torch.float16 else 14)
    ours, spec = fused_errors(in_float32_softmax, args, kernel)
    assert spec.residual and (ours <= 1.2 * errors(in_float32_softmax, in_float32_softmax, args)).all(), ours


def test_a_forward_pass_that_fell_back_leaves_the_same_residual(monkeypatch):
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: True)
    args = beside_a_sink(150, 24, torch.float16, height=12)
    expected = fused_errors(in_float32_softmax, args, "portable")[0]
    by_blocks = replace(PORTABLE, launch_plan=lambda *_: LaunchPlan((TorchStep(blockwise.run, (WholeCall(),)),)))
    with changed(select=lambda plans: [replace(plan, family=by_blocks) for plan in plans if plan.family is PORTABLE]):
        ours = errors(torch.compile(in_float32_softmax, backend=Recording()), in_float32_softmax, args)
    assert (ours <= 1.5 * expected).all()


@on_a_gpu
@pytest.mark.parametrize("kernel", ["portable", HOPPER])
def test_without_the_residual_a_sink_costs_no_more_than_in_sdpa(kernel, monkeypatch):
    monkeypatch.setattr(planning, "pays_to_keep_residual", lambda *_: False)
    args = beside_a_sink(1024, 128, HALF)
    sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    assert (fused_errors(attend, args, kernel)[0] <= 1.1 * errors(sdpa, attend, args)).all()


@pytest.mark.parametrize("kernel", ["portable", HOPPER])
def test_the_parts_of_dq_may_cancel_between_tiles_of_keys(kernel):
    """They do if the keys share an offset, and the values of two tiles have different means."""
    q, k, v = qkv(128, 256, batch=1, heads=2, size=64, dtype=HALF, device=DEVICE)
    args = q, k + 3, torch.cat([v[:, :, :128] + 1, v[:, :, 128:] - 1], 2)
    program = FORMS["dense"](q, k)[0]
    assert (fused_errors(program, args, kernel)[0] <= 2 * errors(program, program, args)).all()


HUGE = {
    "dense": FORMS["dense"],
    "causal": FORMS["causal"],
    "window": FORMS["window"],
    "two terms": lambda q, k: (attention(lambda s, i, j, gain: s * 0.3 + s * gain), (q.new_full((1,), 0.7),)),
}


@pytest.mark.parametrize("form", HUGE)
@pytest.mark.parametrize(
    "kernel, dtype",
    [
        ("portable", torch.float32),
        ("portable", HALF),
        pytest.param("hopper", torch.bfloat16, marks=on_hopper),
    ],
)
def test_the_backward_pass_finds_the_weights_of_huge_scores(kernel, dtype, form):
    """Each row is one-hot, so V's gradient is exact unless its weight is not one."""
    if dtype == torch.float16 and form in ("window", "two terms"):
        pytest.skip("these round the scores to float16, which overflows")
    q, k, v = qkv(128 if INTERPRETING else 512, batch=1, heads=2, size=48, device=DEVICE)
    if INTERPRETING:  # numpy sums a transposed product in another order, so the sums must be exact
        q, k = ((x * 64).round() / 64 for x in (q, k))
    program, extras = HUGE[form](q.to(dtype), k)
    args = (q * 2048).to(dtype), (k * 4096).to(dtype), v.to(dtype), *extras
    result, _, _, d_v = fused_errors(program, args, kernel)[0]
    assert max(result, d_v) < (1e-5 if dtype == torch.float32 else 4e-3)


@on_a_gpu
@pytest.mark.usefixtures("high_precision")
@pytest.mark.parametrize("kernel, queries", [("portable", 512), ("split", 4)])
@pytest.mark.parametrize(
    "program", [FORMS["dense"](None, None)[0], F.scaled_dot_product_attention], ids=["plain", "sdpa"]
)
def test_float32_follows_torchs_precision_as_eager_does(program, kernel, queries):
    """Truncation is a bias, which shows where the values have a mean. SDPA ignores the setting."""
    q, k, v = qkv(queries, 512, heads=8, size=64, device=DEVICE)
    args = q, k, v + 1
    ours, spec = fused_errors(program, args, kernel)
    assert spec.tf32 is (program is not F.scaled_dot_product_attention)
    assert (ours <= 2 * errors(program, program, args) + 2e-6).all(), ours


@on_a_gpu
@pytest.mark.usefixtures("high_precision")
def test_huge_scores_in_tf32():
    q, k, v = qkv(512, size=48, device=DEVICE)
    args = (q * 3e3).half().float(), (k * 3e3).half().float(), v  # which TF32 holds exactly
    assert fused_errors(attend, args, "portable")[0][3] < 1e-3
