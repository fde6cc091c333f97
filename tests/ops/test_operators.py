"""The operators, called directly, and what happens when a kernel fails."""

import math

import pytest
import torch

from dispatchers import changed
from forms import FORMS, attention
from fuseattn import FallbackWarning
from fuseattn.ir.spec import SpecError
from fuseattn.passes import planning
from support import assert_fuses, qkv

# Exported programs hold such texts, so every later release must read this one.
STORED_SPEC = (
    "v0 = mul.f32 score 0.25; v1 = tensor0.f32 head key; v2 = add.f32 v0 v1; v3 = add.i64 query int0; "
    "v4 = le.bool key<9 v3; v5 = where.f32 v4 v2 -inf; v6 = div.f32 1.0 row_sum; v7 = mul.f32 weighted v6; "
    "score = v5; output = v7; dtype = f32; layout = 0 3 1 2 4; row_outputs = row_max"
)


def stored_call():
    q, k, v = (t[:, :, None] for t in qkv(5, 9))
    return q, k, v, [torch.randn(3, 9)], [4], STORED_SPEC


def test_a_stored_spec_means_what_it_did():
    q, k, v, (bias,), *_ = args = stored_call()
    scores = (q @ k.mT * 0.25 + bias[:, None, None]).where(torch.ones(5, 9).tril(4) > 0, -torch.inf)
    out, rows = torch.ops.fuseattn.attention(*args)
    torch.testing.assert_close((out, rows), (scores.softmax(-1) @ v, scores.amax(-1, keepdim=True)))
    assert out.permute(0, 3, 1, 2, 4).is_contiguous()


def test_the_fake_agrees_with_the_real_operator():
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(torch.ops.fuseattn.attention.default, stored_call(), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "position, bad, error, message",
    [
        (0, torch.ones(2, 3), ValueError, "takes operands shaped"),
        (1, torch.ones(2, 3, 1, 8, 16), ValueError, "cannot pair"),
        (3, [], ValueError, "2 dimensions in slot 0"),
        (5, "score = __import__('os')", SpecError, "missing or malformed"),
    ],
)
def test_bad_arguments(position, bad, error, message):
    args = list(stored_call())
    args[position] = bad
    with pytest.raises(error, match=message):
        torch.ops.fuseattn.attention(*args)


def test_backward_through_the_operator_is_an_error():
    q, *rest = stored_call()
    with pytest.raises(NotImplementedError, match="no gradients"):
        torch.ops.fuseattn.attention(q.requires_grad_(), *rest)[0].sum().backward()


@pytest.mark.parametrize("form", FORMS)
def test_blocks_on_the_cpu(form, in_small_blocks):
    q, k, v = qkv(200, 260, heads=4, kv_heads=2)
    program, extras = FORMS[form](q, k)
    assert_fuses(program, q, k, v, *extras)


@pytest.mark.parametrize(
    "modify",
    [
        lambda s, i, j, m, n: s.masked_fill(m < 2.0, -math.inf).masked_fill(j > i, -math.inf),
        lambda s, i, j, m, n: s.masked_fill(s < 0.3, -math.inf).masked_fill(j > i, -math.inf),
        lambda s, i, j, m, n: s.where(j <= i, s + (m.clamp(max=2) - 2) * 1e9),
        lambda s, i, j, m, n: s.masked_fill(s < 0, -math.inf).masked_fill(j > i, torch.finfo(s.dtype).min),
        lambda s, i, j, m, n: s.masked_fill(j - i > n[1], -math.inf),
        lambda s, i, j, m, n: s.masked_fill(j < n[0], -math.inf),
        lambda s, i, j, m, n: s.masked_fill(j >= ((i - 3) | 7) + 5, -math.inf),
    ],
    ids=["threshold", "score threshold", "loaded factor", "self-hiding", "no window", "no start", "bitwise"],
)
def test_no_key_with_weight_is_skipped(modify):
    extras = torch.rand(300, 300) * 100, torch.tensor([-(2**63), 2**63 - 1])
    assert_fuses(attention(modify), *qkv(300), *extras)


def test_kernels_that_fail_cost_only_speed(monkeypatch):
    """Every launch fails, since the tensors are on the CPU."""
    monkeypatch.setattr(planning, "_MIN_SCHEDULED_KEYS", 0)
    q, k, v = qkv(70, dtype=torch.float16)
    program, extras = FORMS["padded_with_lowest"](q, k)
    with changed(runs_kernels=lambda _: True), pytest.warns(FallbackWarning) as warned:
        for _ in range(2):  # the second call remembers what the first fell back on
            assert_fuses(program, q, k, v, *extras)
    instead = [str(w.message).split("using ")[1].split(" (")[0] for w in warned if w.category is FallbackWarning]
    assert (instead[0], instead[-1]) == ("no tile skipping", "unfused operators")
    assert len(set(instead)) == len(instead) and any("small tiles" in name for name in instead)
