"""One softmax over keys from several tensors."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

import fuseattn
from support import Recording, assert_fuses, assert_trains, positions, qkv, run_fused, scores

LOWEST = torch.finfo(torch.float32).min


def two_sources(between=lambda s, x: s.softmax(-1)):
    def program(q, k, v, prompt_k, prompt_v, x):
        weights = between(torch.cat([scores(q, prompt_k), scores(q, k)], -1), x)
        first, second = weights.split([prompt_k.shape[2], k.shape[2]], -1)
        return first @ prompt_v + second @ v

    return program


def arguments(prompt=50, **placement):
    """Each row of the last hides other keys: all, none, the whole prompt or all the rest."""
    hidden = torch.rand(7, prompt + 20) < 0.4
    hidden[0], hidden[1], hidden[2, :prompt], hidden[3, prompt:] = True, False, True, True
    return *qkv(7, 20, **placement), *qkv(prompt, batch=1, **placement)[1:], hidden


BETWEEN = {
    "plain": lambda s, hidden: s.softmax(-1),
    "scaled after the join": lambda s, hidden: (s * 30).softmax(-1, dtype=torch.float32).to(s.dtype) * 0.5,
    "a mask of -inf": lambda s, hidden: s.masked_fill(hidden, -inf).softmax(-1),
    "a finite mask": lambda s, hidden: s.masked_fill(hidden, LOWEST).softmax(-1),
    "zeros for empty rows": lambda s, hidden: torch.ops.aten._safe_softmax(s.masked_fill(hidden, -inf), -1),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
@pytest.mark.parametrize("prompt", [50, 3])
def test_results_and_gradients(between, prompt):
    assert_fuses(two_sources(between), *arguments(prompt), sites=2)
    assert_trains(two_sources(between), *arguments(prompt), sites=2)


def test_dynamic_lengths_in_bfloat16():
    assert_trains(two_sources(), *arguments(dtype=torch.bfloat16), sites=2, dynamic=True)


def test_a_shared_prompt_is_read_once_for_the_whole_batch():
    def program(q, k, v, prompt_k, prompt_v):
        joined = torch.cat([torch.einsum("bhgd,hkd->bhgk", q, prompt_k), q @ k.mT], -1).softmax(-1)
        first = torch.einsum("bhgk,hkd->bhgd", joined[..., :90], prompt_v).tanh()
        return first, joined[..., 90:] @ v

    args = *qkv(4, 30, batch=6), *torch.randn(2, 3, 90, 16)
    assert_fuses(program, *args, sites=2)
    assert [site.key_shape for site in fuseattn.explain(program, *args).sites] == [(3, 90, 16), (18, 30, 16)]


def test_three_sources_with_their_own_masks_and_the_keys_first():
    def program(q, *cached):
        parts = [k @ q.mT / 4 for k in cached[:3]]
        i, j = positions(q, cached[1])
        parts[1] = parts[1].masked_fill((j > i).T, -inf)
        weights = torch.cat(parts, -2).softmax(-2).split([k.shape[2] for k in cached[:3]], -2)
        return sum(v.mT @ w for w, v in zip(weights, cached[3:], strict=True))

    q, lengths = qkv(9)[0], (30, 9, 21)
    assert_trains(program, q, *(torch.randn(2, 3, n, 16) for n in lengths * 2), sites=3)


def test_dropout():
    args = arguments()
    ones = [x if n not in (2, 4) else torch.ones_like(x) for n, x in enumerate(args)]
    program = two_sources(lambda s, _: F.dropout((s / 99).softmax(-1), 0.5))
    fused = torch.compile(program, backend=Recording(strict=True))
    assert 0.9 < fused(*ones).mean() < 1.1 and fused(*ones).std() > 0.05


NOT_FUSED = {
    "a gap": lambda w, a, b: w[..., :40] @ a[:, :, :40] + w[..., 50:] @ b,
    "an overlap": lambda w, a, b: w[..., :50] @ a + w[..., 49:69] @ b,
    "a part unread": lambda w, a, b: w[..., :50] @ a,
    "other rows": lambda w, a, b: w[:, :, :3, :50] @ a + w[:, :, 3:6, 50:] @ b,
    "NaNs replaced": lambda w, a, b: w[..., :50].nan_to_num() @ a + w[..., 50:] @ b,
}


@pytest.mark.parametrize("rest", NOT_FUSED.values(), ids=NOT_FUSED)
def test_parts_that_make_no_whole_are_declined(rest):
    def program(q, k, v, prompt_k, prompt_v, hidden):
        joined = torch.cat([scores(q, prompt_k), scores(q, k)], -1).masked_fill(hidden, -inf)
        return rest(joined.softmax(-1), prompt_v, v)

    sites = run_fused(program, *arguments()).sites
    assert sites and not any(site.fused for site in sites)


@pytest.mark.parametrize("prompt, own", [(900, 3), (3, 900)])
def test_one_source_may_be_far_shorter_than_the_other(prompt, own):
    q, k, v = qkv(2, own, batch=1, heads=1)
    assert_fuses(two_sources(), q, k, v, *qkv(2, prompt, batch=1, heads=1)[1:], torch.zeros(()), sites=2)
