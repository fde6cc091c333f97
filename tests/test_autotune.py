"""Timing plans under max-autotune."""

from unittest import mock

import pytest
import torch

from forms import attend
from fuseattn.backend import split_options
from fuseattn.cost.gpus import GPUS
from fuseattn.cost.roofline import ranked
from fuseattn.ir.text import parse_spec
from fuseattn.kernels import autotune, dispatch
from fuseattn.kernels.call import Call
from support import assert_fuses, assert_like_eager, qkv

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "_prepared", {})


@pytest.mark.parametrize(
    "mode, options, tunes",
    [
        (None, {}, False),
        ("reduce-overhead", {}, False),
        ("max-autotune", {}, True),
        ("max-autotune-no-cudagraphs", {}, True),
        (None, {"max_autotune": True}, True),
    ],
)
def test_only_inductors_setting_turns_it_on(mode, options, tunes):
    assert split_options(mode, options)[0].autotune is tunes


@pytest.fixture
def tune(monkeypatch):
    """Tunes a decode over so many keys, on a clock by which the second best plan is the fastest."""
    backend = assert_fuses(attend, *qkv(1, 50), autotune=True, dynamic=True)
    spec = parse_spec(backend.calls("attention")[0].args[5])
    assert spec.autotune
    monkeypatch.setattr(autotune, "_can_time", lambda call: True)
    monkeypatch.setattr(autotune, "_milliseconds", lambda launch: launch())

    def tune(keys):
        q, k = (torch.empty(1, 8, *shape, 128, dtype=torch.bfloat16, device="meta") for shape in ((4, 1), (1, keys)))
        call = Call(spec, q, k, k, mock.Mock(tensors=[], scalars=[keys] * 4), q, q)
        problem = dispatch.problem_of(call)
        second, timed = ranked(problem, GPUS["H100"])[1].plan, []

        def prepare(plan):
            timed.append(plan)
            return lambda _: 1.0 if plan == second else 2.0

        return autotune.best_plan(call, problem, GPUS["H100"], prepare), timed

    return tune


def test_the_winner_is_kept_for_lengths_nearby(tune):
    winner, timed = tune(60_000)
    assert winner == timed[1] and 2 <= len(timed) <= 5
    assert tune(60_000) == tune(60_001) == (winner, [])
    assert tune(3000)[1]


def test_a_damaged_entry_gives_the_cost_models_plan(tune, tmp_path):
    first = tune(60_000)[1][0]
    (entry,) = tmp_path.rglob("fuseattn-plan.txt")
    entry.write_bytes(b"\xff\x00")
    assert tune(60_000) == (first, [])


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 700])
def test_on_a_gpu_with_cuda_graphs(queries, tmp_path):
    args = qkv(queries, 2000, batch=4, heads=16, kv_heads=4, size=64, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(attend, backend="fuseattn", mode="max-autotune")
    with torch.no_grad(), mock.patch.object(autotune, "_milliseconds", wraps=autotune._milliseconds) as clock:
        for _ in range(3):
            assert_like_eager(compiled(*args), attend, args)
    assert 2 <= clock.call_count <= 5 and len(list(tmp_path.rglob("fuseattn-plan.txt"))) == 1
