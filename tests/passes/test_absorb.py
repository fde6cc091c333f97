"""Elementwise work before and after an attention, fused into its kernel."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from forms import ABSORBED, attend, rotary_tables, rotated
from fuseattn.ir.text import parse_spec
from fuseattn.passes import planning
from support import Recording, assert_fuses, assert_like_eager, qkv

ARITHMETIC = ("mul", "add", "sub", "sigmoid", "silu", "cat", "stack", "neg", "tanh")


@pytest.fixture
def always_absorbing(monkeypatch):
    monkeypatch.setattr(planning, "pays_to_absorb", lambda *_: True)


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def names_in(backend):
    return [getattr(node.target, "__name__", str(node.target)) for node in backend.graphs[0].graph.nodes]


def arithmetic_left(backend):
    return [name for name in names_in(backend) if name in ARITHMETIC]


def spec_of(backend, site=0):
    return parse_spec(backend.calls("attention")[site].args[5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ABSORBED)
def test_nothing_is_left_beside_the_operator(form, dtype, always_absorbing):
    q, k, v = qkv(3, 50, heads=4, kv_heads=2, size=32, dtype=dtype)
    program, extras = ABSORBED[form](q, k)
    assert arithmetic_left(assert_fuses(program, q, k, v, *extras)) == []


@pytest.mark.parametrize("form", ["rotary", "gate", "residual_after_the_merge"])
def test_dynamic_lengths(form):
    q, k, v = qkv(21, 50, heads=4, kv_heads=2, size=32)
    program, extras = ABSORBED[form](q, k)
    assert_fuses(program, q, k, v, *extras, dynamic=True)


@pytest.mark.parametrize("queries, absorbs_keys", [(1, True), (2048, False)])
def test_work_on_keys_is_absorbed_only_where_it_is_not_repeated(queries, absorbs_keys):
    def program(q, k, v, cos, sin):
        return attend(rotated(q, cos[-queries:], sin[-queries:]), rotated(k, cos, sin), v)

    q, k, v = qkv(queries, 2048, batch=1, heads=8, kv_heads=2, size=64, dtype=torch.bfloat16)
    rows = spec_of(assert_fuses(program, q, k, v, *rotary_tables(k))).operands
    assert [row is not None for row in rows] == [True, absorbs_keys, False]


def test_what_others_read_is_still_computed():
    def program(q, k, v, cos, sin, gate):
        q, gate = rotated(q, cos, sin), gate.sigmoid()
        out = attend(q, k, v)
        return (out * gate).tanh(), out, q, gate

    q, k, v = qkv(size=32)
    spec = spec_of(assert_fuses(program, q, k, v, *rotary_tables(q), torch.randn_like(q)))
    assert spec.operands == (None, None, None) and not spec.loads


def test_a_gate_that_others_read_is_loaded():
    def program(q, k, v, gate):
        gate = gate.sigmoid()
        return attend(q, k, v) * gate, gate

    q, k, v = qkv()
    assert arithmetic_left(assert_fuses(program, q, k, v, torch.randn_like(q))) == ["sigmoid"]


def test_a_gate_may_be_projected_after_the_attention():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.gate, self.out = nn.Linear(48, 144), nn.Linear(48, 48), nn.Linear(48, 48)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 3, 16)).permute(2, 0, 3, 1, 4)
            merged = attend(q, k, v).transpose(1, 2).flatten(2)
            return self.out(merged * torch.sigmoid(self.gate(x)))

    assert arithmetic_left(assert_fuses(Gated(), torch.randn(2, 19, 48))) == []


def test_the_difference_of_two_attentions_is_taken_by_the_second():
    def program(q, k, v, weight):
        first, second = attend(q, k, v), attend(k, q, v)
        return first - weight * second

    backend = assert_fuses(program, *qkv(), torch.rand(3, 1, 1), sites=2)
    assert arithmetic_left(backend) == [] and len(spec_of(backend, 1).loads) == 2


def test_a_result_scaled_by_its_own_statistics():
    def program(q, k, v):
        s = q @ k.mT
        out = s.softmax(-1) @ v
        return out * s.logsumexp(-1, keepdim=True).sigmoid()

    assert_fuses(program, *qkv())


@pytest.mark.parametrize("victim", range(6))
def test_an_input_that_is_overwritten_meanwhile(victim):
    def program(*inputs):
        q, k, v, cos, sin, gate = inputs = [tensor.clone() for tensor in inputs]
        q, gate = rotated(q, cos, sin), gate.sigmoid()
        out = attend(q, k, v)
        inputs[victim].mul_(3)
        return out * gate, inputs[victim]

    q, k, v = qkv(size=32)
    assert_fuses(program, q, k, v, *rotary_tables(q), torch.randn_like(q))


def test_a_gate_that_learns_beside_a_frozen_attention():
    def program(q, k, v, gate):
        return attend(q, k, v) * gate.sigmoid()

    q, k, v = qkv()
    gate = torch.randn_like(q, requires_grad=True)
    got, want = (
        torch.autograd.grad(f(q, k, v, gate).sum(), gate) for f in (torch.compile(program, backend="fuseattn"), program)
    )
    torch.testing.assert_close(got, want)


def test_a_wider_residual_keeps_its_precision():
    q, k, v = qkv(dtype=torch.bfloat16)
    backend = assert_fuses(lambda q, k, v, x: x + attend(q, k, v), q, k, v, torch.randn(q.shape) * 1000)
    assert arithmetic_left(backend) == ["add"]


def test_a_cast_within_the_work_still_rounds():
    def program(q, k, v):
        return (attend(q, k, v) * 3).to(torch.bfloat16).float() + 1e-4

    q, k, v = qkv()
    v = torch.full_like(v, 1.001)
    backend = assert_fuses(program, q, k, v)
    assert arithmetic_left(backend) == []
    assert backend.graphs[0](q, k, v)[0].unique().tolist() == [pytest.approx(3.0001, abs=1e-6)]


def test_masked_rows_stay_nan_through_a_gate_and_can_be_cleared():
    def program(q, k, v, keep):
        out = (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v
        return torch.nan_to_num(out * 2), (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v * 2

    keep = torch.rand(37, 1) < 0.5
    assert arithmetic_left(assert_fuses(program, *qkv(), keep.expand(37, 37), sites=2)) == []


def test_through_inductor():
    def program(x, weight, cos, sin):
        q, k, v, gate = (x @ weight).unflatten(-1, (4, 2, 32)).permute(2, 0, 3, 1, 4)
        out = attend(rotated(q, cos, sin), rotated(k, cos, sin), v) * gate.sigmoid()
        return x + out.transpose(1, 2).flatten(2)

    args = torch.randn(2, 40, 64), torch.randn(64, 256) / 8, *rotary_tables(torch.empty(1, 1, 40, 32))
    with torch.no_grad():
        assert_like_eager(torch.compile(program, backend="fuseattn", options={"strict": True})(*args), program, args)


def test_a_cache_that_is_written_before_the_residual_is_not_copied():
    def program(q, k, v, x):
        k, v = k * 2, v + 1
        out = plain(q, k, v)
        k[:, :, :1], v[:, :, :1] = q, x
        return x + out, k, v

    q, k, v = qkv(1, 40)
    assert "clone.default" not in names_in(assert_fuses(program, q, k, v, torch.randn_like(q)))


ROUNDED = {
    "overflow": (torch.float16, lambda q, k, v, x: ((plain(q, k, v) + 3e4) * 4).nan_to_num()),
    "equality": (torch.bfloat16, lambda q, k, v, x: plain(q, k, v) * (x * 3 == (x * 3).sort(0)[0].amax(0))),
    "another_half": (torch.bfloat16, lambda q, k, v, x: (plain(q, k, v) * 1e5).half() * 0.5),
    "quantised_gate": (torch.bfloat16, lambda q, k, v, x: plain(q, k, v) * (x * 9.7).round()),
    "quantised_values": (torch.bfloat16, lambda q, k, v, x: plain(q[:, :, :1], k, (x[:, :, :1] * v * 9.7).floor())),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_that_decides_something(name, always_absorbing):
    dtype, program = ROUNDED[name]
    q, k, v = qkv(8, dtype=dtype)
    args, backend = (q * 0, k, torch.ones_like(v), torch.randn_like(q)), Recording()
    assert torch.equal(torch.compile(program, backend=backend)(*args), program(*args))
    assert backend.sites[0].absorbed


def test_a_difference_taken_in_float32_keeps_the_weights_in_float32(always_absorbing):
    def program(q, k, v, x):
        return (plain(q.float(), k.float(), v.float()) - x).to(q.dtype)

    q, k, v = qkv(dtype=torch.bfloat16)
    (call,) = assert_fuses(program, q, k, v, torch.randn(q.shape)).calls("attention")
    assert any(torch.float32 in node.args for node in call.graph.nodes)


def pooled(q, k, v):
    out = plain(q, k, v)
    return ((k @ q[:, :, :1].mT).softmax(-2) * out).sum(-2)


def as_keys(q, k, v):
    return (plain(q, k, v) * q[:, :, :1]).sum(-1).softmax(-1)[:, :, None] @ v


def as_bias(q, k, v):
    out = plain(q, k, v)
    return (k @ q.mT + out).softmax(-1) @ v


def weighed_by_the_next(q, k, v):
    s = k @ q.mT
    return plain(q, k, v) * s.logsumexp(-1, keepdim=True).sigmoid(), s.softmax(-1) @ v


@pytest.mark.parametrize("program", [pooled, as_keys, as_bias, weighed_by_the_next])
def test_nothing_is_taken_from_a_later_attention(program, always_absorbing):
    assert "softmax" not in names_in(assert_fuses(program, *qkv(16), sites=2))


def test_two_attentions_merged_by_their_statistics(always_absorbing):
    def program(q, k, v):
        near, far = (q * v) @ k.mT, (q * k) @ v.mT
        share = (near.logsumexp(-1, keepdim=True) - far.logsumexp(-1, keepdim=True)).sigmoid()
        return near.softmax(-1) @ v * share + far.softmax(-1) @ k * (1 - share)

    assert "softmax" not in names_in(assert_fuses(program, *qkv(), sites=2))


@pytest.mark.parametrize("what", ["gate", "statistic"])
def test_nothing_moves_into_autocast(what, always_absorbing):
    def program(q, k, v, weight):
        s = q @ k.mT
        out = s.softmax(-1) @ v
        gate = nn.functional.linear(q.mT, weight, weight[0]).sigmoid() if what == "gate" else q
        other = s.logsumexp(-1) @ weight if what == "statistic" else None
        with torch.autocast("cpu", torch.bfloat16):
            return out * gate, other

    assert_fuses(program, *qkv(16), torch.randn(16, 16))


def test_a_frozen_result_may_be_added_to_in_place():
    def program(q, k, v, learnt):
        with torch.no_grad():
            out = plain(q, k, v) + q
        out += learnt
        return out

    args, backend = (*qkv(), torch.randn(16, requires_grad=True)), Recording()
    got, want = torch.compile(program, backend=backend)(*args), program(*args)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), args[3])) for out in (got, want)))
    assert backend.calls("attention")


def test_a_result_whose_shape_is_read_later_is_not_computed_twice(always_absorbing):
    def program(q, k, v, gate):
        out = plain(q, k, v)
        return (out.flatten(2) * gate).view_as(out)

    assert "softmax" not in names_in(assert_fuses(program, *qkv(), torch.randn(37 * 16)))


def test_work_stays_with_a_copy_that_is_needed_anyway(always_absorbing):
    q, k, v = qkv()
    backend = assert_fuses(lambda q, k, v, x: x + plain(q, k, v).mT.flatten(1, 2), q, k, v, torch.randn(2, 48, 37))
    assert arithmetic_left(backend) == ["add"]


def test_stored_queries_are_not_computed_again_for_the_keys(always_absorbing):
    def program(x, gain):
        q = x * gain
        return torch.bmm(torch.bmm(q, (q * gain).mT).softmax(-1), x)

    assert assert_fuses(program, torch.randn(2, 5, 16), torch.rand(16)).sites[0].absorbed.count("mul") < 2


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_float_of_the_length_does_not_recompile(side, always_absorbing):
    def program(q, k, v):
        scale = k.shape[2] ** -0.5
        return plain(q * scale + 1, k, v) if side == "before" else plain(q, k, v) * scale

    backend = Recording()
    compiled = torch.compile(program, backend=backend)
    for length in (20, 21):
        args = qkv(length)
        for tensor in args:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        assert_like_eager(compiled(*args), program, args)
    assert len(backend.graphs) == 1


def rolled(x, side):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1) * side + x


STEPS = [
    torch.mul,
    rolled,
    lambda x, side: side + x,
    lambda x, side: x * side.sigmoid(),
    lambda x, side: x / (side * side + 1),
    lambda x, side: torch.where(side > 0, x, 0.25),
    lambda x, side: x * (side * 2).round().long(),
    lambda x, side: (x.float() * side.float()).to(x.dtype),
    lambda x, side: torch.lerp(x, side, 0.3).clamp(-1, 1),
    lambda x, side: (x.transpose(1, 2).contiguous() - 0.5).transpose(1, 2),
    lambda x, side: nn.functional.pad(x[..., 1:], (0, 1)) + side,
    lambda x, side: x.flip(-1) * side[..., :1],
]


@st.composite
def work(draw, shape, dtype):
    """A chain of steps, each with a side tensor that is broadcast and laid out at random."""
    chain = []
    for step in draw(st.lists(st.sampled_from(STEPS), max_size=3)):
        sizes, order = [draw(st.sampled_from([size, 1])) for size in shape], draw(st.permutations(range(4)))
        chain.append((step, torch.empty_permuted(sizes, order, dtype=dtype).normal_()))
    return chain


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_work_on_every_side(data):
    torch.manual_seed(0)
    torch.compiler.reset()
    queries, size, kv_heads, dtype = (
        data.draw(st.sampled_from(choices))
        for choices in ([5, 1], [16, 6, 24], [2, 4, 1], [torch.float32, torch.bfloat16, torch.float16])
    )
    q, k, v = qkv(queries, 19, heads=4, kv_heads=kv_heads, size=size, dtype=dtype)
    chains = [data.draw(work(x.shape, dtype)) for x in (q, k, v, q)]
    steps = [[step for step, _ in chain] for chain in chains]

    def program(q, k, v, *sides):
        sides = list(sides)

        def worked(x, which):
            for step in steps[which]:
                x = step(x, sides.pop(0))
            return x

        return worked(attend(worked(q, 0), worked(k, 1), worked(v, 2)), 3)

    with mock.patch.object(planning, "pays_to_absorb", lambda *_: True):
        assert_fuses(program, q, k, v, *(side for chain in chains for _, side in chain))
