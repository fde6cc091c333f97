"""Timing plans under max-autotune."""

from unittest import mock

import pytest
import torch

from forms import attend
from fuseattn.cost.gpus import GPUS
from fuseattn.integration.backend import split_options
from fuseattn.ir.evaluate import Captured
from fuseattn.ir.text import parse_policy, parse_spec
from fuseattn.kernels.call import Call
from fuseattn.kernels.problems import problem_of
from fuseattn.runtime import autotune, timings
from fuseattn.runtime.families import ranked
from support import Recording, assert_fuses, assert_like_eager, qkv

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch, dispatcher):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    "mode, options, tunes",
    [
        (None, {}, False),
        ("reduce-overhead", {}, False),
        ("max-autotune", {}, True),
        ("max-autotune-no-cudagraphs", {}, True),
        (None, {"max_autotune": True}, True),
        (None, {"max_autotune": True, "deterministic": True}, False),
    ],
)
def test_only_inductors_setting_turns_it_on(mode, options, tunes):
    assert split_options(mode, options)[0].autotune is tunes


@pytest.fixture
def tune(monkeypatch):
    """Tunes a decode over so many keys, on a clock by which the second best plan is the fastest."""
    backend = assert_fuses(attend, *qkv(1, 50), autotune=True, dynamic=True)
    spec, policy = (parse(backend.calls("attention")[0].args[5]) for parse in (parse_spec, parse_policy))
    assert policy.autotune
    monkeypatch.setattr(timings, "has_clock", lambda device: True)
    monkeypatch.setattr(autotune, "executable", lambda launch_plan, *_: launch_plan)

    def tune(keys):
        q, k = (torch.empty(1, 8, *shape, 128, dtype=torch.bfloat16, device="meta") for shape in ((4, 1), (1, keys)))
        call = Call(spec, policy, q, k, k, Captured([], [keys] * 4), q, q)
        plans, timed = ranked(problem := problem_of(call), GPUS["H100"], call.variant), []
        by_launch_plan = {plan.launch_plan(call, GPUS["H100"]): plan for plan in plans}

        def clock(launch_plan, call):
            timed.append(by_launch_plan[launch_plan])
            return 1.0 if timed[-1] == plans[1] else 2.0

        monkeypatch.setattr(timings, "seconds", clock)
        return autotune.best_plan(call, plans, problem, GPUS["H100"], None), timed

    return tune


def test_the_winner_is_kept_for_lengths_nearby(tune):
    winner, timed = tune(60_000)
    assert winner == timed[1] and 2 <= len(timed) <= 5
    assert tune(60_000) == tune(60_001) == (winner, [])
    assert tune(3000)[1]


def test_a_damaged_entry_gives_the_cost_models_plan(tune, tmp_path):
    first = tune(60_000)[1][0]
    (entry,) = tmp_path.rglob("fuseattn-*.txt")
    entry.write_bytes(b"\xff\x00")
    assert tune(60_000) == (first, [])


def test_a_deterministic_run_is_never_timed_nor_reuses_a_timed_launch(launches, monkeypatch):
    monkeypatch.setattr(autotune, "best_plan", mock.Mock(side_effect=lambda call, plans, *_: plans[-1]))
    compiled, args = torch.compile(attend, backend=Recording(autotune=True)), qkv(1, 5000, dtype=torch.float16)
    compiled(*args)
    torch.use_deterministic_algorithms(True)
    try:
        compiled(*args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert autotune.best_plan.call_count == 1
    assert [launch.name for launch in launches] == ["fuseattn_prefill", "fuseattn_decode", "fuseattn_merge"]


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 700])
def test_on_a_gpu_with_cuda_graphs(queries, tmp_path):
    args = qkv(queries, 2000, batch=4, heads=16, kv_heads=4, size=64, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(attend, backend="fuseattn", mode="max-autotune")
    with torch.no_grad(), mock.patch.object(timings, "seconds", wraps=timings.seconds) as clock:
        for _ in range(3):
            assert_like_eager(compiled(*args), attend, args)
    assert 2 <= clock.call_count <= 5 and len(list(tmp_path.rglob("fuseattn-*.txt"))) == 1
