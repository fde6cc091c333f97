"""Inputs that share memory at one call and not at another."""

import warnings
from math import inf

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseattn
from fuseattn.fusion import findings_of, hazards_in
from fuseattn.options import Options
from fuseattn.passes import planning
from support import qkv, scores

STRICT = {"backend": "fuseattn", "options": {"strict": True}}


def counting(q, k, v, length, counter):
    hidden = torch.arange(8) >= length
    counter.add_(3)
    return scores(q, k).masked_fill(hidden, -inf).softmax(-1) @ v


def writing_values_late(q, k, v, new):
    s = scores(q, k)
    v[:, :, 3] = new
    return s.softmax(-1) @ v


def fuse(program, args):
    class Program(nn.Module):
        def forward(self, *inputs):
            return program(*inputs)

    fused, report = fuseattn.fuse(torch.export.export(Program(), tuple(x.clone() for x in args)).module(), args)
    assert [site.fused for site in report.sites] == [True]
    return fused


def apart():
    return torch.tensor([4]), torch.tensor([4])


def together():
    both = torch.tensor([4, 0])
    return both[:1], both[:1]


def side_by_side():
    return torch.tensor([4, 4]).split(1)


def test_compiled_inputs_that_alias_at_a_later_call():
    args, compiled = qkv(8), torch.compile(counting, **STRICT)
    for make in (apart, side_by_side):
        with warnings.catch_warnings():
            warnings.simplefilter("error", fuseattn.FallbackWarning)
            assert_close(compiled(*args, *make()), counting(*args, *make()))
    ours, eagers = together(), together()
    with pytest.warns(fuseattn.FallbackWarning, match="shares memory"):
        assert_close((compiled(*args, *ours), ours), (counting(*args, *eagers), eagers))


def test_the_eager_call_runs_the_original_subgraphs(monkeypatch):
    def program(q, k, v, length, counter):
        hidden = torch.arange(8) >= length
        counter.add_(3)
        attend = lambda q, k, v, hidden: scores(q, k).masked_fill(hidden, -inf).softmax(-1) @ v  # noqa: E731
        return checkpoint(attend, q, k, v, hidden, use_reentrant=False)

    monkeypatch.setattr("fuseattn.integration.backend.compile_with_inductor", lambda graph, *_: graph)
    args = [x.requires_grad_() for x in qkv(8)]
    compiled = torch.compile(program, **STRICT)
    assert_close(compiled(*args, *apart()), program(*args, *apart()))
    with pytest.warns(fuseattn.FallbackWarning, match="shares memory"):
        got, want = (call(*args, *together()) for call in (compiled, program))
    assert_close(*((out, torch.autograd.grad(out.sum(), args)) for out in (got, want)))


def test_a_copy_that_checks_for_aliases_exports_and_compiles():
    args = qkv(8)
    fused = fuse(counting, (*args, *apart()))
    exported = torch.export.export(fused, (*args, *apart())).module()
    for call in (exported, torch.compile(fused, backend="aot_eager", fullgraph=True)):
        assert_close(call(*args, *apart()), counting(*args, *apart()))


def test_a_copy_names_the_inputs_that_alias_at_a_later_call():
    args = qkv(8)
    fused = fuse(counting, (*args, *apart()))
    assert_close(fused(*args, *side_by_side()), counting(*args, *side_by_side()))
    for call in (fused, torch.compile(fused, backend="eager", fullgraph=True)):
        length, counter = together()
        with pytest.raises(Exception, match="'inputs_3' shares memory with the input 'inputs_4'"):
            call(*args, length, counter)
        assert counter == 4


@pytest.mark.parametrize("make", [apart, together, side_by_side])
def test_examples_that_alias_serve_any_inputs(make):
    def program(q, k, v, length, counter):
        counter.add_(3)
        return counting(q, k, v, length, counter)

    args = qkv(8)
    fused = fuse(program, (*args, *together()))
    assert_close(fused(*args, *make()), program(*args, *make()))


def test_one_example_for_several_inputs():
    def attend(q, k, v):
        return (q @ k.transpose(2, 3)).softmax(-1) @ v

    args = qkv(8)
    fused, report = fuseattn.fuse(fx.symbolic_trace(attend), args[:1] * 3)
    assert report.sites[0].fused
    assert_close(fused(*args), attend(*args))


def test_a_cache_that_is_written_within_the_site_is_checked_and_not_copied():
    q, k, v = qkv(1, 8)
    new = torch.randn(2, 3, 16)
    fused = fuse(writing_values_late, (q, k, v, new))
    assert not [
        node for node in fused.graph.nodes if "clone" in str(node.target) or "fuseattn.copy" in str(node.target)
    ]
    assert_close(fused(q, k, v.clone(), new), writing_values_late(q, k, v.clone(), new))
    with pytest.raises(ValueError, match="shares memory"):
        fused(q, k, k, new)


def hazards(program, *args):
    """The names of the inputs that must lie apart."""
    found = set()

    def backend(graph, inputs):
        names = [node.name.lower()[2:-1] for node in graph.graph.find_nodes(op="placeholder")]
        findings = findings_of(graph, inputs, Options(strict=True))
        assert findings
        given = hazards_in(findings)
        found.update(tuple(names[given.sources[n]] for n in pair) for pair in given.pairs)
        return graph

    torch.compile(program, backend=backend, fullgraph=True)(*args)
    return found


def test_a_decode_step_needs_no_check():
    def step(q, k, v, new, at):
        k.index_copy_(2, at, new)
        v.index_copy_(2, at, new)
        out = scores(q, k).masked_fill(torch.arange(8) > at, -inf).softmax(-1) @ v
        at += 1
        return out

    assert hazards(step, *qkv(1, 8), torch.randn(2, 3, 1, 16), torch.tensor([5])) == set()


def test_the_backward_pass_reads_later_still():
    def program(q, k, v, length, counter):
        out = scores(q, k).masked_fill(torch.arange(8) >= length, -inf).softmax(-1) @ v
        counter += 3
        return out

    assert hazards(program, *qkv(8), *apart()) == set()
    assert ("length", "counter") in hazards(program, *(x.requires_grad_() for x in qkv(8)), *apart())


def test_a_shared_schedule_is_read_at_the_first_site(planned_for_a_gpu, monkeypatch):
    def program(q, k, v, padding, other):
        q = scores(q, k).masked_fill(padding.cumsum(0) > 0, -inf).softmax(-1) @ v
        other.logical_not_()
        return scores(q, k).masked_fill(padding.cumsum(0) > 0, -inf).softmax(-1) @ v

    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)
    assert ("padding", "other") in hazards(program, *qkv(8), torch.arange(8) > 5, torch.arange(8) > 5)
