"""The line that describes the work on an operand."""

import pytest
import torch

from forms import attend, rotary_tables, rotated
from fuseattn.ir.text import parse_spec
from fuseattn.passes import planning
from fuseattn.report.prologues import summary
from support import assert_fuses, qkv


def swapped(x):
    return torch.cat(x.chunk(2, -1)[::-1], -1)


def by_halves(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, :16], sin[:, :16]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def from_one_table(x, table, _):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], table[:, ::2], table[:, 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def partial(x, cos, sin):
    return torch.cat([rotated(x[..., :8], cos[:, :8], sin[:, :8]), x[..., 8:]], -1)


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def through_addcmul(x, cos, sin):
    return torch.addcmul(x * cos, torch.cat([-x[..., 16:], x[..., :16]], -1), sin)


LONG = " (see --show formulas)"
SUMMARIES = {
    "rotate_half": (rotated, "rotary embedding"),
    "in float32": (lambda x, cos, sin: rotated(x.float(), cos.float(), sin.float()).to(x.dtype), "rotary embedding"),
    "by halves": (by_halves, "rotary embedding"),
    "interleaved": (interleaved, "rotary embedding"),
    "from one table": (from_one_table, "rotary embedding"),
    "through addcmul": (through_addcmul, "rotary embedding"),
    "partial": (partial, "rotary embedding on 8 of 32 features"),
    "both add": (lambda x, cos, sin: x * cos + swapped(x) * sin, "mul x2, where, add" + LONG),
    "both subtract": (lambda x, cos, sin: x * cos - x.flip(-1) * sin, "mul x2, sub" + LONG),
    "with more work": (lambda x, cos, sin: rotated(x, cos, sin).tanh(), "mul x3, where, add, tanh" + LONG),
    "short": (lambda x, cos, sin: x * cos, "tensor0[batch, head, query, feature] * tensor1[query, feature]"),
}


@pytest.mark.parametrize(("work", "expected"), SUMMARIES.values(), ids=SUMMARIES)
def test_a_rotary_embedding_is_known_by_its_structure(work, expected, monkeypatch):
    monkeypatch.setattr(planning, "pays_to_absorb", lambda *_: True)
    q, k, v = qkv(5, 9, size=32, dtype=torch.bfloat16)
    backend = assert_fuses(lambda q, k, v, *tables: attend(work(q, *tables), k, v), q, k, v, *rotary_tables(q))
    assert summary(parse_spec(backend.calls("attention")[0].args[5]).operands[0]) == expected
