"""A hint can be followed without changing what the model computes, and then the site fuses. Or it says what runs."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuseattn
from support import assert_fuses, assert_trains, qkv, scores

ROWS = torch.tensor([5, 0, 1])


def declined(program, *args):
    with torch.no_grad():
        site, *_ = fuseattn.explain(program, *args).sites
    assert not site.fused
    return site


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def normalised(e):
    return e / e.sum(-1, keepdim=True)


def squared_distances(q, k):
    return q.square().sum(-1)[..., None] + k.square().sum(-1)[..., None, :] - 2 * q @ k.mT


def diagonal_written(q, k, v):
    s = scores(q, k)
    s.diagonal(dim1=-2, dim2=-1).zero_()
    return s.softmax(-1) @ v


def two_sets_of_keys(q, k, v):
    return torch.cat([scores(q, k), scores(q, v)], -1).softmax(-1) @ torch.cat([v, k], -2)


# The words of the hint, the program that gets it, and the program that follows it.
FOLLOWED = {
    "power": (
        "math.log(base)",
        lambda q, k, v: normalised(3 ** scores(q, k)) @ v,
        lambda q, k, v: (scores(q, k) * math.log(3)).softmax(-1) @ v,
    ),
    "normalize": ("torch.softmax", lambda q, k, v: F.normalize(scores(q, k).exp(), p=1, dim=-1) @ v, attend),
    "global maximum": (
        "amax(-1, keepdim=True)",
        lambda q, k, v: normalised(((s := scores(q, k)) - s.max()).exp()) @ v,
        lambda q, k, v: normalised(((s := scores(q, k)) - s.amax(-1, keepdim=True)).exp()) @ v,
    ),
    "shifted, then scaled": (
        "leave it to the softmax",
        lambda q, k, v: (((s := scores(q, k) + v[..., :1, :8]) - s.amax(-1, keepdim=True)) * 4).softmax(-1) @ v,
        lambda q, k, v: ((scores(q, k) + v[..., :1, :8]) * 4).softmax(-1) @ v,
    ),
    "baddbmm_": (
        "a @ b + bias",
        lambda q, k, v: v[0, ..., :8].clone().baddbmm_(q[0], k[0].mT).softmax(-1) @ v[0],
        lambda q, k, v: (q[0] @ k[0].mT + v[0, ..., :8]).softmax(-1) @ v[0],
    ),
    "scores of a linear layer": (
        "a @ b + bias",
        lambda q, k, v: F.linear(q[0, 0], k[0, 0], k[1, 0, :, 0]).softmax(-1) @ v[0, 0],
        lambda q, k, v: (q[0, 0] @ k[0, 0].T + k[1, 0, :, 0]).softmax(-1) @ v[0, 0],
    ),
    "values of a linear layer": (
        "a @ b + bias",
        lambda q, k, v: F.linear(scores(q, k).softmax(-1), v[0, 0].T, v[1, 0, 0]),
        lambda q, k, v: attend(q, k, v[0, 0]) + v[1, 0, 0],
    ),
    "cdist": (
        "2 * q @ k.mT",
        lambda q, k, v: (-torch.cdist(q, k)).softmax(-1) @ v,
        lambda q, k, v: (-squared_distances(q, k).clamp(min=0).sqrt()).softmax(-1) @ v,
    ),
    "cosines": (
        "write them with q @ k.mT",
        lambda q, k, v: F.cosine_similarity(q[..., None, :], k[..., None, :, :], dim=-1).softmax(-1) @ v,
        lambda q, k, v: (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).softmax(-1) @ v,
    ),
    "gathered rows": (
        "pick those queries",
        lambda q, k, v: scores(q, k).softmax(-1)[:, :, ROWS] @ v,
        lambda q, k, v: attend(q[:, :, ROWS], k, v),
    ),
    "averaged heads": (
        "take the mean of the results",
        lambda q, k, v: scores(q, k).softmax(-1).mean(1) @ v[:, 0],
        lambda q, k, v: attend(q, k, v[:, :1]).mean(1),
    ),
    "two sets of keys": (
        "joins queries or keys",
        two_sets_of_keys,
        lambda q, k, v: attend(q, torch.cat([k, v], -2), torch.cat([v, k], -2)),
    ),
    "diagonal": (
        "masked_fill",
        diagonal_written,
        lambda q, k, v: scores(q, k).masked_fill(torch.eye(8, dtype=torch.bool), 0).softmax(-1) @ v,
    ),
    "expanded weights": (
        "weights @ values",
        lambda q, k, v: (scores(k, q[:, :, :1]).softmax(-2).expand_as(v) * v).sum(-2, keepdim=True),
        lambda q, k, v: attend(q[:, :, :1], k, v),
    ),
}


@pytest.mark.parametrize(("words", "program", "followed"), FOLLOWED.values(), ids=FOLLOWED)
def test_following_the_hint_keeps_the_result_and_fuses(words, program, followed):
    args = qkv(8, heads=2)
    assert words in declined(program, *args).hint
    torch.testing.assert_close(followed(*args), program(*args), atol=1e-4, rtol=1e-4)
    assert_fuses(followed, *args)


def test_wide_values_fuse_in_slices():
    def in_slices(q, k, v):
        weights = scores(q, k).softmax(-1)
        return torch.cat([weights @ part for part in v.split(1024, -1)], -1)

    args = qkv(8, batch=1, value_size=1040)
    assert "slices of the values" in declined(attend, *args).hint
    assert_fuses(in_slices, *args, sites=2)


def test_a_statistic_that_learns_fuses_with_gradients_on():
    def program(q, k, v):
        s = scores(q, k)
        with torch.no_grad():
            result = s.softmax(-1) @ v
        return result, s.logsumexp(-1)

    def followed(q, k, v):
        s = scores(q, k)
        return (s.softmax(-1) @ v).detach(), s.logsumexp(-1)

    (site,) = fuseattn.explain(program, *(x.requires_grad_() for x in qkv(8))).sites
    assert "detach its result" in site.hint
    assert_trains(followed, *qkv(8))


NOTHING_TO_DO = {
    "wide head": lambda q, k, v: attend(q.repeat(1, 1, 1, 65), k.repeat(1, 1, 1, 65), v),
    "talking heads": lambda q, k, v: torch.einsum("bhqk,hg->bgqk", scores(q, k).softmax(-1), q[0, :, 0, :3]) @ v,
    "weights squared": lambda q, k, v: scores(q, k).softmax(-1).square() @ v,
    "cumsum": lambda q, k, v: scores(q, k).cumsum(-1).softmax(-1) @ v,
    "distances in another norm": lambda q, k, v: torch.cdist(q, k, p=1).softmax(-1) @ v,
}


@pytest.mark.parametrize("program", NOTHING_TO_DO.values(), ids=NOTHING_TO_DO)
def test_where_only_another_model_would_fuse_the_hint_says_what_runs(program):
    hint = declined(program, *qkv(8)).hint
    assert hint == "there is no kernel for this form, so it runs as written, with its scores in memory"


def test_a_declined_sdpa_runs_in_torch():
    site = declined(lambda *args: F.scaled_dot_product_attention(*args), *qkv(8, size=2048))
    assert site.reason == "its head size of 2048 is above 1024" and site.hint.endswith("own attention runs instead")


CONDITIONAL = {
    "softmax over the queries": lambda q, k, v: scores(q, k).softmax(-2) @ v,
    "float64": lambda q, k, v: attend(q.double(), k.double(), v.double()),
    "weights read": lambda q, k, v: ((p := scores(q, k).softmax(-1)) @ v, p[:, :, :2] * p[:, :, 2:4]),
}


@pytest.mark.parametrize("program", CONDITIONAL.values(), ids=CONDITIONAL)
def test_a_hint_that_would_change_the_result_gives_its_condition(program):
    hint = declined(program, *qkv(8)).hint
    assert hint.startswith("if ") and "otherwise it runs as written" in hint
