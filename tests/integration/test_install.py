"""`fuseattn.install`, and functions that are precompiled through it and through the backend."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close

import fuseattn
from support import qkv

from .passes_run import passes_run


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def over_queries(q, k, v):
    return (q @ k.mT).div(4.0).softmax(-2) @ v


def counts_then_attends(q, k, v, length, counter):
    hidden = torch.arange(k.shape[2]) >= length
    counter += 9
    return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def fuses(compiled):
    args = qkv()
    with passes_run() as passes:
        assert_close(compiled(*args), attend(*args))
    return passes == {"forward": 1}


def test_it_holds_for_any_call_while_it_is_installed(without_inductor):
    earlier = torch.compile(attend)
    assert not fuses(earlier)
    with fuseattn.install():
        during = torch.compile(attend, backend="inductor")
        assert fuses(during) and fuses(earlier)
        assert not fuses(torch.compile(attend, backend="eager"))
    assert not any(map(fuses, (torch.compile(attend), during, earlier)))


def test_it_holds_for_other_threads(without_inductor):
    with fuseattn.install(), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.compile(attend), *qkv()).result()
    assert "fuseattn.attention" in without_inductor.call_args.args[0].code


def test_the_caches_on_disk_keep_the_two_apart(without_codegen):
    def fuses_and_hits():
        counters.clear()
        return fuses(torch.compile(attend)), counters["aot_autograd"]["autograd_cache_hit"]

    for is_warm in (False, True):
        with fuseattn.install():
            installed = fuses_and_hits()
        removed = fuses_and_hits()
        assert (installed[0], removed[0]) == (True, False)
        assert not is_warm or (installed[1], removed[1]) == (1, 1)


def test_the_latest_one_rules_and_any_can_be_removed(without_inductor):
    original, compiled = torch._TorchCompileInductorWrapper.__call__, torch.compile(over_queries)
    first, second = fuseattn.install(), fuseattn.install(strict=True)
    for _ in range(2):
        first.remove()
        with pytest.raises(BackendCompilerFailed, match="strict mode"):
            compiled(*qkv())
    with fuseattn.install():
        compiled(*qkv())
    second.remove()
    assert torch._TorchCompileInductorWrapper.__call__ is original


def test_the_named_backend_fuses_once_and_keeps_its_own_options(without_inductor, caplog):
    with fuseattn.install(variant="decode"), caplog.at_level(logging.INFO, "fuseattn"):
        assert fuses(torch.compile(attend, backend="fuseattn", options={"variant": "prefill"}))
    assert ["fused as prefill" in record.getMessage() for record in caplog.records if record.name == "fuseattn"] == [
        True
    ]
    assert without_inductor.call_count == 1


def test_the_callers_settings_win(without_inductor):
    with fuseattn.install(mode="max-autotune", epilogue_fusion=False):
        assert fuses(torch.compile(attend, options={"triton.cudagraphs": False}))
    patches = without_inductor.call_args.kwargs["config_patches"]
    assert [patches[name] for name in ("max_autotune", "epilogue_fusion", "triton.cudagraphs")] == [True, False, False]


@pytest.mark.parametrize("program", [attend, over_queries])
def test_inductor_gets_what_the_backend_gives_it(program, without_inductor):
    def given(**settings):
        torch.compile(program, mode="max-autotune", **settings)(*qkv())
        (graph, _), keywords = without_inductor.call_args
        return graph.code, {
            name: x if isinstance(x, int) else type(x) for name, x in keywords["config_patches"].items()
        }

    with fuseattn.install():
        installed = given()
    assert installed == given(backend="fuseattn") and installed[1]["comprehensive_padding"] is False


def test_the_users_own_passes_still_run(without_codegen):
    before, joint = [], []
    with torch._inductor.config.patch(pre_grad_custom_pass=before.append), fuseattn.install():
        assert fuses(torch.compile(attend, options={"joint_custom_pre_pass": joint.append}))
    assert len(before) == len(joint) == 1


@pytest.mark.parametrize(
    "options, kind, message",
    [
        ({"varient": "decode"}, ValueError, "did you mean 'variant'"),
        ({"strict": "yes"}, TypeError, "takes True or False"),
        ({"mode": "quick"}, ValueError, "the modes are"),
    ],
)
def test_a_bad_option_installs_nothing(options, kind, message, without_inductor):
    with pytest.raises(kind, match=message):
        fuseattn.install(**options)
    assert not fuses(torch.compile(attend))


def precompiled_and_loaded(program, args, backend, path):
    with fuseattn.install(), torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(program, backend=backend, fullgraph=True).aot_compile((args, {}))
    compiled.save_compiled_function(str(path))
    with path.open("rb") as file:
        return compiled, torch.compiler.load_compiled_function(file)


def test_a_precompiled_function_checks_for_overlapping_inputs(without_codegen, tmp_path):
    def apart():
        return *args, torch.tensor([20]), torch.tensor([20])

    def overlapping():
        both = torch.tensor([20, 0])
        return *args, both[:1], both[:1]

    args = qkv()
    compiled, loaded = precompiled_and_loaded(counts_then_attends, apart(), "inductor", tmp_path / "saved")
    with passes_run() as passes:
        assert_close(loaded(*apart()), counts_then_attends(*apart()))
    assert passes == {"forward": 1}
    with pytest.warns(fuseattn.FallbackWarning, match="shares memory"):
        assert_close(compiled(*overlapping()), counts_then_attends(*overlapping()))
    with pytest.raises(ValueError, match=r"shares memory .* pass a clone"):
        loaded(*overlapping())
    # Users' files hold these names, so none may move.
    assert set(re.findall(rb"(fuseattn\.[\w.]+)\x94\x8c.(\w+)", (tmp_path / "saved").read_bytes())) == {
        (b"fuseattn.integration.wrappers", b"Checks"),
        (b"fuseattn.passes.rewrite.aliasing", b"Hazards"),
        (b"fuseattn.torch_private.precompile", b"_WrappedCacheEntry"),
    }


def test_a_precompiled_function_trains_and_refuses_a_second_derivative(without_codegen, tmp_path):
    args = tuple(x.requires_grad_() for x in qkv())
    for call in precompiled_and_loaded(attend, args, "fuseattn", tmp_path / "saved"):
        with passes_run() as passes:
            assert_close(*(torch.autograd.grad(one(*args).square().sum(), args) for one in (call, attend)))
        assert passes == {"forward": 1, "backward": 1}
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(call(*args).sum(), args, create_graph=True)


@pytest.fixture
def through_precompile_cache(without_codegen):
    """Runs a program once, and gives it as the next process would find it in Dynamo's cache."""

    def reloaded(program, run):
        run(torch.compile(program, backend="fuseattn"))
        PrecompileContext.save_to_dynamo_cache()
        PrecompileContext.clear()
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(program, backend="fuseattn")
        assert counters["dynamo_cache"] == {"dynamo_cache_hit": 1}
        return compiled

    with fresh_cache(), torch._dynamo.config.patch(caching_precompile=True):
        yield reloaded
    PrecompileContext.clear()


def test_the_precompile_cache_serves_a_graph_that_needs_no_check(through_precompile_cache):
    assert fuses(through_precompile_cache(attend, lambda call: call(*qkv())))
    assert not counters["stats"]["unique_graphs"]


def test_the_precompile_cache_keeps_the_check_for_overlapping_inputs(through_precompile_cache):
    args = qkv()
    compiled = through_precompile_cache(
        counts_then_attends, lambda call: call(*args, torch.tensor([20]), torch.tensor([20]))
    )
    compiled(*args, torch.tensor([20]), torch.tensor([20]))
    ours, eagers = torch.tensor([20, 0]), torch.tensor([20, 0])
    with pytest.warns(fuseattn.FallbackWarning, match="shares memory"):
        assert_close(compiled(*args, ours[:1], ours[:1]), counts_then_attends(*args, eagers[:1], eagers[:1]))


def test_the_precompile_cache_keeps_the_refusal_of_a_second_derivative(through_precompile_cache):
    args = tuple(x.requires_grad_() for x in qkv())
    compiled = through_precompile_cache(attend, lambda call: call(*args).sum().backward())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(compiled(*args).sum(), args, create_graph=True)
