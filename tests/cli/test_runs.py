"""`fuseattn verify`, `fuseattn bench` and the examples, which all really run."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest
import torch

import factories
from dispatchers import after_each
from fuseattn.cli import bench, common, timing, verify
from fuseattn.kernels.call import Call


def numbers(out, label):
    (line,) = (line for line in out.splitlines() if line.startswith(f"{label} "))
    return [float(number) for number in re.findall(r"\d\.\de[-+]\d+", line)]


def test_verify(run):
    result = run("verify models.py:small --dtype float16")
    assert result.status == 0 and "fused 1 of 1" in result.out and result.out.endswith("Matches eager.\n")
    _, error, eagers, limit = numbers(result.out, "output")
    assert 1e-5 < error < limit and 1e-5 < eagers < 1e-2
    assert "[3/3] Compiling with fuseattn" in result.err


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_verify_finds_a_wrong_kernel(run, factor):
    with after_each(Call, lambda call: call.out.mul_(factor)):
        result = run("verify models.py:small --dtype float16")
    assert result.status == 1 and "FAIL" in result.out and result.out.endswith("Does not match eager.\n")


@pytest.mark.parametrize(
    ("got", "eager", "passes"),
    [
        ([1, -1e9], [1, -1e9], True),
        ([1.1, -1e9], [1, -1e9], False),
        ([1, -2e9], [1, -1e9], False),
        ([1, torch.nan, -torch.inf], [1, torch.nan, -torch.inf], True),
        ([1, torch.nan], [1, -torch.inf], False),
        ([1, torch.inf], [1, -torch.inf], False),
    ],
)
def test_huge_numbers_hide_no_error(got, eager, passes):
    got, eager = torch.tensor(got), torch.tensor(eager)
    assert verify._compare("", got, eager, eager.double(), 5e-6).passes == passes


def test_verify_looks_inside_dataclasses():
    result = dataclasses.make_dataclass("Result", ["logits", "note"])([x := torch.ones(1)], "")
    assert dict(common.tensors_in((None, result), "output")) == {"output[1].logits[0]": x}


def test_verify_needs_numbers_to_compare(run):
    result = run("verify models.py:overflows")
    assert result.status == 2 and "returns no finite numbers in eager" in result.err


def test_verify_a_program_that_fixes_its_types(run):
    class Cast(factories.Causal):
        def forward(self, q, k, v):
            return super().forward(q.to(torch.float32), k, v)

    torch.export.save(torch.export.export(Cast(), (), factories.small()[1]), "cast.pt2")
    result = run("verify cast.pt2")
    assert result.status == 0 and "warning: it does not run in torch.float64" in result.err
    assert len(numbers(result.out, "output")) == 3 and "the relative distance from eager" in result.out


def test_bench(run):
    result = run("bench models.py:small")
    assert result.status == 0 and "[4/4] Timing the model" in result.err
    time = r" +[1-9][\d.]* [um]?s"
    for line in (rf"Inductor{time} +1\.00x", rf"fuseattn{time} +[\d.]+x", rf"models.py:\d+ +\w+ +1{time}{time}"):
        assert re.search(f"(?m)^{line}", result.out), result.out


def test_bench_goes_on_if_inductor_runs_out_of_memory(run, monkeypatch):
    def full(graph, inputs):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(bench._BACKENDS, "Inductor", full)
    result = run("bench models.py:small")
    assert result.status == 0 and re.search("Inductor +out of memory", result.out)


def test_copies_of_operands_fill_the_cache_and_keep_their_strides():
    q, mask = torch.randn(8, 8).T, torch.ones(64).expand(1000, 64)
    sets = timing._operand_sets((q, [mask], "spec"), wanted_bytes=3 * 512)
    assert [(q.stride(), mask.stride()) for q, (mask,), _ in sets] == [((1, 8), (0, 1))] * 4
    assert len({q.data_ptr() for q, _, _ in sets}) == 4


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_without_attention_nothing_is_compiled(run, command):
    result = run(f"{command} models.py:no_attention")
    assert (result.status, result.err) == (0, "") and "found no attention" in result.out


@pytest.mark.parametrize("name", ["custom_mask", "evict", "exported", "hugging_face", "mean_flow", "paged_fp8"])
def test_an_example(capsys, monkeypatch, name):
    if name == "hugging_face":
        pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    importlib.import_module(name).main()
    assert capsys.readouterr().out.endswith("Matches eager.\n")
