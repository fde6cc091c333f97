"""A first call on an unknown GPU: on the one at hand, or in the interpreter when test_interpreter.py starts this."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import fuseattn
from dispatchers import changed
from forms import ABSORBED, FORMS, NO_SOFTMAX
from fuseattn.cost.gpus import GPUS
from fuseattn.cost.problem import Problem
from fuseattn.integration.backend import split_options
from fuseattn.ir.policy import Policy
from fuseattn.kernels import devices
from fuseattn.kernels.call import Call
from fuseattn.kernels.devices import INTERPRETING
from fuseattn.kernels.launch_plan import KernelStep
from fuseattn.kernels.reference import sdpa
from fuseattn.runtime import calibration, dispatch, timings
from fuseattn.runtime.compiler import Compiler
from fuseattn.runtime.families import ranked
from fuseattn.torch_private import attention
from fuseattn.torch_private.operators import cpu_attention, cpu_attention_backward
from support import Recording, assert_fuses, assert_gradients_like_eager, assert_trains, qkv

pytest.importorskip("triton")
pytestmark = [] if INTERPRETING else [pytest.mark.gpu]
DEVICE = "cpu" if INTERPRETING else "cuda"
GPU = replace(devices.gpu_of(torch.device(DEVICE)), name="Unknown", capability=(8, 0))
dense, causal, softcap = (FORMS[name](None, None)[0] for name in ("dense", "causal", "softcap"))
TRAINED = ("padded_with_lowest", "sink_and_logsumexp", "padded_silu", "decay")
OTHERS = ("rotary", "sink_and_logsumexp")


def operands(queries=40, batch=1, **sizes):
    return qkv(queries, batch=batch, heads=2, kv_heads=1, dtype=torch.float16, device=DEVICE, **sizes)


def in_a_new_process():
    torch.compiler.reset()
    return changed(gpu_of=lambda _: GPU, compiler=Compiler())


def site_of(program, *args):
    with in_a_new_process():
        (site,) = fuseattn.explain(program, *args).sites
    return site


def forward_on_a_cpu(call, backend):
    assert all(x.data_ptr() % 16 == x.stride(2) % 8 == 0 for x in (call.q, call.k, call.v))
    return cpu_attention(call.q, call.k, call.v, 0.0, call.is_causal, scale=call.scale)


def backward_on_a_cpu(call, backend, out, lse, d_out):
    return cpu_attention_backward(d_out, call.q, call.k, call.v, out, lse, 0.0, call.is_causal, scale=call.scale)


@pytest.fixture(autouse=True)
def unknown_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if INTERPRETING:  # torch's kernel for CPUs stands in for those for GPUs
        monkeypatch.setattr(timings, "has_clock", lambda _: True)
        monkeypatch.setattr(attention, "forward", forward_on_a_cpu)
        monkeypatch.setattr(attention, "backward", backward_on_a_cpu)
    with in_a_new_process():
        yield


class Race:
    """Notes what is built and timed. By its clock one kernel is the fastest, and another may be spoilt."""

    def __init__(self):
        self.fastest, self.spoilt, self.timed, self.build = "decode", None, [], calibration.executable

    def executable(self, plan, call, compiler):
        kernels = " ".join(step.name for step in plan.steps if isinstance(step, KernelStep)) or "torch"
        launch = self.build(plan, call, compiler)

        def run(call):
            launch(call)
            if self.spoilt and self.spoilt in kernels:
                (call.d_k if hasattr(call, "d_k") else call.out)[..., 8:] = 0

        run.kernels = kernels
        return run

    def seconds(self, launch, call):
        self.timed.append(launch.kernels)
        return 1.0 if self.fastest in launch.kernels else 2.0


@pytest.fixture
def race(monkeypatch):
    race = Race()
    monkeypatch.setattr(calibration, "executable", race.executable)
    monkeypatch.setattr(timings, "seconds", race.seconds)
    return race


@pytest.fixture
def by_torch(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(sdpa, name, mock.Mock(wraps=getattr(sdpa, name)))
    return sdpa


def test_the_winner_runs_is_kept_and_is_reported(race, by_torch, caplog):
    args = operands(20, keys=100)
    assert site_of(dense, *args).winner is None
    with caplog.at_level(logging.INFO, "fuseattn"):
        assert_fuses(dense, *args)
    assert all(any(name in kernels for kernels in race.timed) for name in ("prefill", "decode", "torch"))
    assert "decode wins a forward pass on the Unknown" in caplog.text and by_torch.forward.call_count == 1
    race.timed.clear()
    with in_a_new_process():
        assert_fuses(dense, *args)
    assert race.timed == [] and by_torch.forward.call_count == 1
    assert (site := site_of(dense, *args)).winner == "decode" and "runs the decode kernel" in str(site)


@pytest.mark.parametrize(
    "layout",
    [lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), lambda x: F.pad(x, (1, 0))[..., 1:]],
    ids=["heads inner", "misaligned"],
)
def test_torchs_kernel_may_win_both_passes_and_the_report_says_so(layout, race, by_torch):
    race.fastest, args = "torch", [layout(x).requires_grad_() for x in operands()]
    assert_trains(causal, *args)
    assert (by_torch.forward.call_count, by_torch.backward.call_count) == (2, 2)  # to check it, and to use it
    site = site_of(causal, *args)
    assert (site.winner, site.backward_winner) == ("torch", "torch")
    assert "calibrated: the forward pass runs torch's own kernel; the backward" in str(fuseattn.Report([site]))


def test_torchs_kernel_is_no_contender_where_a_row_may_be_empty(race):
    q, k, v = operands()
    program, extras = FORMS["padded_with_infinity"](q, k)
    assert_fuses(program, q, k, v, *extras)
    assert race.timed and "torch" not in race.timed


@pytest.mark.parametrize("kernel, check", [("prefill", assert_fuses), ("backward_keys", assert_trains)])
def test_a_wrong_kernel_is_neither_timed_nor_used(kernel, check, race):
    race.fastest = race.spoilt = kernel
    with pytest.warns(fuseattn.FallbackWarning, match="a portable kernel gives wrong results on the Unknown"):
        check(causal, *operands())
    assert "torch" in race.timed and not any(kernel in kernels for kernels in race.timed)


def test_where_every_kernel_is_wrong_the_reference_runs(race, tmp_path):
    race.spoilt = "prefill"
    with pytest.warns(fuseattn.FallbackWarning) as warned:
        assert_fuses(softcap, *operands())
    assert "using unfused operators" in str(warned[-1].message) and not list(tmp_path.rglob("fuseattn-*.txt"))


@pytest.mark.parametrize(
    "form, check", [(form, assert_trains) for form in TRAINED] + [(x, assert_fuses) for x in OTHERS]
)
def test_right_kernels_raise_no_alarm(form, check, race):
    """One would be a warning, which is an error here."""
    q, k, v = operands(20, batch=2)
    program, extras = (FORMS | ABSORBED | NO_SOFTMAX)[form](q, k)
    check(program, q, k, v, *extras)
    assert race.timed


@pytest.mark.parametrize("scale, values_differ", [(6e4, True), (1e-7, True), (1, False)])
def test_nor_do_gradients_that_overflow_underflow_or_cancel(scale, values_differ, race):
    q, k, v = operands(20)
    v = v if values_differ else v[:, :, :1].expand_as(v).contiguous()
    backend = Recording()
    out = torch.compile(causal, backend=backend)(q.requires_grad_(), k, v)
    out.backward(torch.rand_like(out) * scale)
    assert backend.sites[0].fused and any("backward" in kernels for kernels in race.timed)


def test_a_known_winner_is_checked_once_in_each_process(race):
    race.fastest = "prefill"
    assert_fuses(dense, *operands())
    race.spoilt = "prefill"
    with changed(), mock.patch.object(calibration, "Sample") as sample:
        torch.compile(dense, backend=Recording())(*operands())
    assert not sample.called
    with in_a_new_process(), pytest.warns(fuseattn.FallbackWarning, match="wrong results"):
        assert_fuses(dense, *operands())
    assert site_of(dense, *operands()).winner == "torch"


def test_a_wrong_kernel_stays_out_where_the_timing_has_no_memory(race, monkeypatch):
    race.spoilt = "prefill"
    monkeypatch.setattr(timings, "seconds", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.warns(fuseattn.FallbackWarning, match="wrong results"):
        assert_fuses(dense, *operands())


def test_our_kernels_run_where_none_of_torchs_is_allowed(race):
    with torch.nn.attention.sdpa_kernel([]):
        assert_fuses(dense, *operands())
    assert race.timed and "torch" not in race.timed


@pytest.mark.parametrize("name", ["A100", "B200"])
def test_each_family_has_a_contender_with_a_plain_softmax(name):
    plans = ranked(Problem(16, 4, 4096, 4096, 64, 64, 2, has_headroom=True), GPUS[name])
    call = mock.Mock(Call, autotunes=False, policy=Policy(batch_invariant=True))
    contenders = calibration._contenders(call, plans, GPUS[name])
    plain = {x.family for x in contenders if "lazy=False" in x.config and "polynomial=True" not in x.config}
    assert "lazy=True" in contenders[0].config and plain == {plan.family.name for plan in plans}


def test_a_warm_up_on_zeros_clears_no_kernel(race):
    assert_fuses(dense, *(x.zero_() for x in operands()))
    assert race.timed and not dispatch.current().compiler.checked


@pytest.mark.parametrize("why", ["deterministic", "batch_invariant", "capture", "option", "measured"])
def test_when_nothing_is_timed(why, race, monkeypatch, request):
    sample = mock.Mock(side_effect=calibration.Sample)
    monkeypatch.setattr(calibration, "Sample", sample)
    monkeypatch.setattr(timings, "is_capturing", lambda _: why == "capture")
    torch.use_deterministic_algorithms(why == "deterministic")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with changed(gpu_of=lambda _: replace(GPU, name="H100" if why == "measured" else GPU.name)):
        assert_fuses(dense, *operands(), calibrate=why != "option", batch_invariant=why == "batch_invariant")
    assert race.timed == [] and sample.called == (why in ("deterministic", "batch_invariant"))


def test_inductors_deterministic_option_turns_it_off():
    assert [split_options(None, options)[0].calibrate for options in ({}, {"deterministic": True})] == [True, False]


@pytest.mark.skipif(INTERPRETING, reason="needs a clock")
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_every_contender_is_right_on_a_real_clock_and_under_cuda_graphs(backend, caplog):
    args = qkv(2048, heads=16, kv_heads=4, size=64, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(causal, backend="fuseattn", mode="reduce-overhead")
    with (
        changed(gpu_of=lambda device: replace(devices.gpu_of(device), name="Unknown")),
        torch.nn.attention.sdpa_kernel(backend),
        caplog.at_level(logging.DEBUG, "fuseattn"),
    ):
        for _ in range(3):
            assert_gradients_like_eager(compiled, causal, args)
    contests = [record.getMessage() for record in caplog.records if " wins a " in record.getMessage()]
    assert len(contests) == 2 and all("torch" in line and "portable" in line for line in contests), contests
