"""The whole path, through Inductor."""

import logging
import math
import os
import runpy
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import fuseattn
from fuseattn.integration import backend
from fuseattn.kernels.reference import blocks
from support import assert_like_eager, positions, qkv, scores


def causal(q, k, v):
    i, j = positions(q, k)
    return scores(q, k).masked_fill(j > i, -math.inf).softmax(-1) @ v


def over_queries(q, k, v):
    return (q @ k.transpose(-2, -1)).div(4.0).softmax(-2) @ v


def operators_run(call, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(*args)
    return [event.name for event in profile.events() if event.name.startswith("fuseattn::")]


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_a_profile_shows_the_operator_and_the_log_its_site(caplog):
    args = qkv()
    compiled = torch.compile(causal, backend="fuseattn")
    with caplog.at_level(logging.INFO, "fuseattn"):
        assert_like_eager(compiled(*args), causal, args)
    assert operators_run(compiled, *args) == ["fuseattn::attention"]
    (site,) = fuseattn.explain(causal, *args).sites
    assert [record.getMessage() for record in caplog.records if record.name == "fuseattn"] == [str(site)]


def test_a_reset_works_before_inductor_is_imported():
    code = """
        import sys, torch
        torch.compile(lambda x: x + 1, backend="fuseattn")
        torch.compiler.reset()
        print("torch._inductor.cudagraph_trees" in sys.modules)
    """
    assert python(code).strip() == "False"


def test_a_restarted_trace_is_logged_once(caplog):
    def scaled(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    args = (*qkv(), 0.25)
    with caplog.at_level(logging.INFO, "fuseattn"):
        assert_like_eager(torch.compile(scaled, backend="fuseattn", dynamic=True)(*args), scaled, args)
    assert ["fused as" in record.getMessage() for record in caplog.records if record.name == "fuseattn"] == [True]


def test_needs_neither_an_import_nor_triton_and_its_cache_serves_a_new_process(tmp_path):
    code = """
        import sys, torch
        sys.modules["triton"] = None
        q, k, v = torch.randn(3, 2, 9, 8)
        program = lambda q, k, v: (q @ k.mT * {scale}).softmax(-1) @ v
        torch.testing.assert_close(torch.compile(program, backend="fuseattn")(q, k, v), program(q, k, v))
        assert "fuseattn.ops" in sys.modules
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    hits = [python(code.format(scale=scale), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for scale in (0.5, 0.5, 0.25)]
    assert [int(count) for count in hits] == [0, 1, 0]


def test_another_version_of_the_source_misses_the_cache(monkeypatch):
    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(causal, backend="fuseattn")(*qkv(11))
        return counters["inductor"]["fxgraph_cache_hit"]

    hits()
    assert hits() == 1
    monkeypatch.setattr(backend, "source_hash", mock.Mock(return_value=os.urandom(8).hex()))
    assert hits() == 0


def test_modes_and_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(backend, "compile_with_inductor", lambda g, _, patches: seen.append(patches) or g)
    for settings in ({"mode": "reduce-overhead"}, {"options": {"mode": "reduce-overhead", "epilogue_fusion": False}}):
        torch.compile(causal, backend="fuseattn", **settings)(*qkv())
    assert [(p["triton.cudagraphs"], p.get("epilogue_fusion")) for p in seen] == [(True, None), (True, False)]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"options": {"varient": "decode"}}, r"did you mean 'variant'.*variant, strict.*max_autotune"),
        ({"options": {"variant": "fast"}}, "the variants are 'prefill' and 'decode'"),
        ({"options": {"strict": "yes"}}, "takes True or False"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune"),
        ({"mode": "quick"}, "the modes are .*reduce-overhead"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(causal, backend="fuseattn", **settings)(*qkv())


@pytest.mark.parametrize("variant", ["prefill", "decode"])
def test_an_option_forces_the_variant(variant, caplog):
    args = qkv(2, 300)
    with caplog.at_level(logging.INFO, "fuseattn"):
        assert_like_eager(torch.compile(causal, backend="fuseattn", options={"variant": variant})(*args), causal, args)
    assert f"fused as {variant}" in caplog.text


def test_strict_makes_a_refusal_an_error():
    with pytest.raises(
        BackendCompilerFailed, match=r"test_backend.py:\d+: declined: the softmax runs over another"
    ) as e:
        torch.compile(over_queries, backend="fuseattn", options={"strict": True})(*qkv())
    assert isinstance(e.value.inner_exception, fuseattn.DeclinedError)


def test_inductors_own_patterns_stay_off_a_declined_site():
    args = qkv()
    counters.clear()
    compiled = torch.compile(over_queries, backend="fuseattn", options={"fx_graph_cache": False})
    assert_like_eager(compiled(*args), over_queries, args)
    assert counters["inductor"]["fuse_attention"] == 0


def test_a_users_own_pass_still_runs():
    graphs = []
    torch.compile(causal, backend="fuseattn", options={"joint_custom_pre_pass": graphs.append})(*qkv())
    assert len(graphs) == 1


def test_a_site_that_needs_gradients_trains(caplog):
    args = [t.requires_grad_() for t in qkv()]
    with caplog.at_level(logging.INFO, "fuseattn"):
        got = torch.autograd.grad(torch.compile(causal, backend="fuseattn")(*args).square().sum(), args)
    torch.testing.assert_close(got, torch.autograd.grad(causal(*args).square().sum(), args))
    assert "fused as" in caplog.text


def test_two_threads_call_one_model():
    compiled = torch.compile(causal, backend="fuseattn")
    inputs = [qkv(150) for _ in range(8)]
    compiled(*inputs[0])
    with ThreadPoolExecutor(2) as pool:
        for args, result in zip(inputs, pool.map(lambda args: compiled(*args), inputs), strict=True):
            assert_like_eager(result, causal, args)


@pytest.mark.parametrize("value_size", [16, 8], ids=["torch_kernel", "blocks"])
def test_the_cpu_allocates_nothing_of_queries_by_keys(value_size, monkeypatch):
    monkeypatch.setitem(blocks._BLOCK_SCORES, "cpu", 2**16)
    q, k, v = qkv(4096, batch=1, heads=1, size=16)
    args = q, k, v[..., :value_size]
    compiled = torch.compile(causal, backend="fuseattn")
    assert_like_eager(compiled(*args), causal, args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        compiled(*args)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 4096 // 8


def test_the_quickstart(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quickstart.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "fused 2 of 2" in printed and "Matches eager" in printed


@pytest.mark.gpu
def test_cuda_graphs_follow_a_changed_mask():
    def padded(q, k, v, valid):
        return scores(q, k).masked_fill(~valid[:, None, None], torch.finfo(q.dtype).min).softmax(-1) @ v

    compiled = torch.compile(padded, backend="fuseattn", mode="reduce-overhead")
    counters.clear()
    for length in (900, 1, 0, 500):
        valid = torch.arange(1000, device="cuda") < torch.tensor([[length], [1000]], device="cuda")
        args = (*qkv(1000, heads=12, size=64, device="cuda", dtype=torch.bfloat16), valid)
        assert_like_eager(compiled(*args), padded, args)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_rotary_embeddings_that_inductor_would_pad():
    def rotary(q, k, v, angles):
        def rotated(x):
            first, second = x.transpose(1, 2).chunk(2, -1)
            cos, sin = angles.mT.cos().to(x.dtype), angles.mT.sin().to(x.dtype)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        k, v = (t.repeat_interleave(2, 1) for t in (rotated(k), v.transpose(1, 2)))
        return causal(rotated(q), k, v)

    q, k, v = (torch.randn(2, 37, heads, 32, device="cuda", dtype=torch.bfloat16) for heads in (4, 2, 2))
    args = q, k, v, torch.randn(16, 37, device="cuda")
    assert_like_eager(torch.compile(rotary, backend="fuseattn", options={"strict": True})(*args), rotary, args)


@pytest.mark.gpu
def test_a_declined_site_keeps_eagers_strides():
    args = qkv(70, device="cuda")
    compiled = torch.compile(over_queries, backend="fuseattn", options={"force_shape_pad": True})
    assert_like_eager(compiled(*args), over_queries, args)


@pytest.mark.gpu
def test_a_long_causal_attention_needs_only_its_result():
    q, k, v = qkv(131_072, batch=1, heads=8, size=128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = torch.compile(causal, backend="fuseattn")(q, k, v)
    assert torch.cuda.max_memory_allocated() - before <= 1.01 * out.nbytes
    assert_like_eager(out[:, :, -64:].contiguous(), causal, (q[:, :, -64:], k, v))
