"""`--train`, and the figures of the backward pass beside what really runs."""

import dataclasses
import re
from math import inf
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import factories
import fuseattn
from command import TINY_LLAMA, write_config
from dispatchers import after_each, unlaunched
from fuseattn.kernels.backward.call import Backward
from fuseattn.report.sites import TRAINING_FIELDS
from support import Recording, positions, qkv, scores


def causal(s, q, k):
    i, j = positions(q, k)
    return s.masked_fill(j > i, -inf)


def grouped(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return causal(scores(q, k), q, k).softmax(-1) @ v


def in_place(q, k, v):
    i, j = positions(q, k)
    return (q @ k.mT).div_(4).masked_fill_(j > i, -inf).softmax(-1) @ v


def table(q, k, v, bias):
    i, j = positions(q, k)
    return (scores(q, k) + bias[:, (i - j).clamp(0, 7)]).softmax(-1) @ v


def shared_mask(q, k, v, hidden):
    for _ in range(2):
        q = scores(q, k).masked_fill(hidden, -inf).softmax(-1) @ v
    return q


FORMS = {
    "softcap": (lambda q, k, v: causal(torch.tanh(scores(q, k) / 30) * 30, q, k).softmax(-1) @ v, ()),
    # What `F.dropout` runs on a GPU.
    "dropout": (lambda q, k, v: torch.native_dropout(scores(q, k).softmax(-1), 0.1, True)[0] @ v, ()),
    "idle dropout": (lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 0.0) @ v, ()),
    "grouped": (grouped, ()),
    "float32 softmax": (lambda q, k, v: scores(q, k).softmax(-1, dtype=torch.float32).to(v.dtype) @ v, ()),
    "sdpa": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), ()),
    "bias": (lambda q, k, v, bias: (scores(q, k) + bias).softmax(-1) @ v, (4, 96, 96)),
    "table": (table, (4, 8)),
    "in place": (in_place, ()),
}


def inputs_of(form):
    operands = qkv(96, heads=4, kv_heads=2 if form == "grouped" else 4, dtype=torch.bfloat16)
    learned = [torch.randn(shape, dtype=torch.bfloat16)] if (shape := FORMS[form][1]) else []
    return [x.requires_grad_() for x in (*operands, *learned)]


def run_saving(program, inputs):
    """The result, and the bytes of the storages that autograd keeps."""
    kept = {}

    def save(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        return program(*inputs), sum(kept.values())


class Moved(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            tensors = (x for x in tree_leaves((args[op.__name__.startswith("new_") :], result)) if torch.is_tensor(x))
            self.count += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


@pytest.mark.parametrize("form", FORMS)
def test_the_figures_are_those_of_real_runs(form):
    program, inputs = FORMS[form][0], inputs_of(form)
    (site,) = fuseattn.explain(program, *inputs).sites
    out, saved = run_saving(program, inputs)
    upstream = torch.ones_like(out)
    with Moved() as moved:
        torch.autograd.grad(out, inputs, upstream)
    assert site.saved_bytes_before == pytest.approx(saved, abs=16)  # a scalar may be saved as a tensor
    assert site.backward_hbm_bytes_before == pytest.approx(moved.count, abs=64)
    with unlaunched():  # only kernels keep a residual
        assert site.saved_bytes_after == run_saving(torch.compile(program, backend=Recording()), inputs)[1]
    assert site.dropout == (0.1 if form == "dropout" else None)


def test_what_sites_share_is_saved_once():
    inputs = [*inputs_of("softcap"), torch.rand(96, 96) < 0.5]
    first, second = fuseattn.explain(shared_mask, *inputs).sites
    assert first.saved_bytes_before + second.saved_bytes_before == run_saving(shared_mask, inputs)[1]
    assert first.saved_bytes_after - second.saved_bytes_after == sum(x.nbytes for x in inputs[1:])


def test_dropout_in_place_counts_as_the_other_kind():
    def program(q, k, v, inplace):
        return F.dropout(scores(q, k).softmax(-1) * 1, 0.2, inplace=inplace) @ v

    one, other = (fuseattn.explain(program, *inputs_of("dropout"), x).sites[0] for x in (True, False))
    assert all(getattr(one, field) == getattr(other, field) for field in TRAINING_FIELDS)


def test_a_learned_bias_costs_a_kernel():
    program, (*operands, bias) = FORMS["bias"][0], inputs_of("bias")
    learned, fixed = (fuseattn.explain(program, *operands, x).sites[0] for x in (bias, bias.detach()))
    statistics = 8 * operands[0][..., 0].numel()
    more = 4 * operands[0].nbytes + statistics + 2 * bias.nbytes
    assert learned.backward_hbm_bytes_after - fixed.backward_hbm_bytes_after == more


def test_the_summary_shows_the_backward_pass():
    report = str(fuseattn.explain(FORMS["dropout"][0], *inputs_of("dropout")))
    for line in ("  dropout: 0.1", "  backward HBM traffic: ", "In all, memory saved for backward: "):
        assert f"\n{line}" in report
    with torch.no_grad():
        assert "backward" not in str(fuseattn.explain(grouped, *inputs_of("grouped")))


def test_saved_memory_grows_linearly(run):
    (short,), (long,) = (run(f"report models.py:head --train --json --seq {n}").sites for n in (4096, 40960))
    each_row, residual = 4 * 64 * 2 + 8, 64
    assert (short["saved_bytes_after"], long["saved_bytes_after"]) == (
        4096 * (each_row + residual),
        40960 * (each_row + residual),
    )
    assert long["saved_bytes_before"] > 90 * short["saved_bytes_before"]
    (inference,) = run("report models.py:head --json").sites
    assert short.keys() - inference.keys() == set(TRAINING_FIELDS)


def test_a_hugging_face_model_trains(run):
    pytest.importorskip("transformers")
    write_config(TINY_LLAMA | {"attention_dropout": 0.25})
    result = run("report hf:model --train --seq 512 --show graph --show kernel")
    assert (result.status, result.err) == (0, "") and max(map(len, result.out.splitlines())) <= 80
    for part in ("Dropout   0.25 of", "Saved for backward", "Saved before", "fuseattn::trainable_attention("):
        assert part in result.out


def test_an_archive_trains(run):
    model, inputs = factories.small()
    torch.export.save(torch.export.export(model, (), inputs), "small.pt2")
    (site,) = run("report small.pt2 --train --json").sites
    (expected,) = fuseattn.explain(model, **{name: x.requires_grad_() for name, x in inputs.items()}).sites
    assert all(site[field] == dataclasses.asdict(expected)[field] for field in TRAINING_FIELDS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report models.py:head --train --decode", "--train cannot go with --decode"),
        ("verify models.py:always_drops --train", "drops attention weights at random"),
    ],
)
def test_what_cannot_train_is_an_error(run, line, message):
    result = run(line)
    assert result.status == 2 and message in result.err


def test_verify_compares_gradients(run):
    result = run("verify models.py:projected --train")
    assert result.status == 0 and re.search(r"(?m)^keys\.weight\.grad .* ok$", result.out), result.out
    with after_each(Backward, lambda call: call.d_k.mul_(1.01)):
        result = run("verify models.py:projected --train")
    assert result.status == 1 and re.search(r"(?m)^keys\.weight\.grad .* FAIL$", result.out), result.out


def test_bench_times_both_passes(run, monkeypatch):
    calls = []
    monkeypatch.setattr("fuseattn.cli.bench._BACKENDS", {"Inductor": "eager", "fuseattn": Recording()})
    with after_each(Backward, calls.append):
        result = run("bench models.py:small --train")
    assert result.status == 0 and "Forward and backward" in result.out and len(calls) > 2


def test_the_example_follows_eager(capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import train

    # Inductor would take most of a minute over the rest of the model.
    monkeypatch.setattr("fuseattn.integration.backend.compile_with_inductor", lambda graph, *_: graph)
    train.main(steps=3)
    assert capsys.readouterr().out.endswith("Matches eager.\n")
