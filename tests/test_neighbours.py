"""Elementwise work before and after an attention, fused into its kernel."""

import math

import pytest
import torch
from torch import nn

from forms import NEIGHBOURS, attend, rotary_tables, rotated
from fuseattn.ir.text import parse_spec
from support import assert_fuses, assert_like_eager, qkv

ARITHMETIC = ("mul", "add", "sub", "sigmoid", "silu", "cat", "stack", "neg", "tanh")


def arithmetic_left(backend):
    names = [getattr(node.target, "__name__", str(node.target)) for node in backend.graphs[0].graph.nodes]
    return [name for name in names if name in ARITHMETIC]


def spec_of(backend, site=0):
    return parse_spec(backend.calls("attention")[site].args[5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", NEIGHBOURS)
def test_nothing_is_left_beside_the_operator(form, dtype):
    q, k, v = qkv(3, 50, heads=4, kv_heads=2, size=32, dtype=dtype)
    program, extras = NEIGHBOURS[form](q, k)
    assert arithmetic_left(assert_fuses(program, q, k, v, *extras)) == []


@pytest.mark.parametrize("form", ["rotary", "gate", "residual_after_the_merge"])
def test_dynamic_lengths(form):
    q, k, v = qkv(21, 50, heads=4, kv_heads=2, size=32)
    program, extras = NEIGHBOURS[form](q, k)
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
