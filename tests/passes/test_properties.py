"""Random attention programs fuse, and they and their near-misses give eager's results."""

from math import inf

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import assert_fuses, run_fused

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def by_hand(s, axis):
    e = (s - s.amax(axis, keepdim=True)).exp()
    return e / e.sum(axis, keepdim=True)


def with_sink(s, axis):
    return torch.cat([torch.ones_like(s.narrow(axis, 0, 1)), s], axis).softmax(axis).narrow(axis, 1, s.size(axis))


def with_corner_shifted(s, amount):
    if min(s.shape[2:]) > 2:  # a write to a single row or column is declined
        s[:, :, 1:, :-1] += amount[:, :, :-1, 1:]
    return s


MATMULS = {
    "matmul": lambda a, b: a @ b,
    "transposed": lambda a, b: (b.mT @ a.mT).mT,
    "bmm": lambda a, b: torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2]),
    "multiply and sum": lambda a, b: (a[..., None] * b[:, :, None]).sum(-2),
    "einsum": lambda a, b: torch.einsum("bhij,bhjk->kbih", a, b).permute(1, 3, 2, 0),
}
REPEATS = {
    "interleaved": lambda x, n: x.repeat_interleave(n, 1),
    "tiled": lambda x, n: x.repeat(1, n, 1, 1),
    "indexed": lambda x, n: x[:, torch.arange(x.size(1) * n) // n],
}
SOFTMAXES = {
    "softmax": torch.softmax,
    "by hand": by_hand,
    "logarithmic": lambda s, axis: s.log_softmax(axis).exp(),
    "sink": with_sink,
}
CONDITIONS = {
    "causal": lambda i, j, ids: j > i,
    "window": lambda i, j, ids: (i - j).abs() > 2,
    "strided": lambda i, j, ids: (i - j) % 3 == 1,
    "blocks": lambda i, j, ids: i // 2 != j // 3,
    "padding": lambda i, j, ids: ids[:, None, None] == 0,
    "documents": lambda i, j, ids: (ids[:, i % ids.size(1)] != ids[:, None])[:, None],
}
MODIFIERS = {
    "filled": lambda s, hide: s.masked_fill(hide, -inf),
    "lowest": lambda s, hide: torch.where(hide, torch.finfo(torch.float32).min, s),
    "added": lambda s, hide: s + hide * -1e30,
    "nudged": lambda s, hide: s - hide * 2.0,
    "capped": lambda s, hide: (s * 0.5).tanh() * 3,
    "in place": lambda s, hide: s.clone().mul_(-0.5).masked_fill_(hide, -inf),
    "corner": lambda s, hide: with_corner_shifted(s.clone(), hide.expand(s.shape)),
    "reversed rows": lambda s, hide: s.flip(2).masked_fill(hide, 0.5).flip(2),
}
NEAR_MISSES = {
    "over queries": lambda s, softmax: softmax(s, 2),
    "over heads": lambda s, softmax: softmax(s, 1),
    "scores transposed": lambda s, softmax: softmax(s.mT, 3),
    "weights transposed": lambda s, softmax: softmax(s, 3).mT,
    "keys reversed": lambda s, softmax: softmax(s, 3).flip(3),
    "rows rolled": lambda s, softmax: softmax(s.roll(1, 2), 3),
    "heads reversed": lambda s, softmax: softmax(s, 3).flip(1),
    "reinterpreted": lambda s, softmax: softmax(s.transpose(1, 2).reshape(s.shape), 3),
    "over pairs of rows": lambda s, softmax: softmax(s.flatten(2), 2).view(s.shape),
    "sums of columns": lambda s, softmax: s.exp() / s.exp().sum(2)[..., None],
    "sums of other rows": lambda s, softmax: s.exp() / s.exp().sum(3, keepdim=True).flip(2),
    "sum of a part": lambda s, softmax: s.exp() / s.exp()[..., 1:].sum(3, keepdim=True),
    "offset": lambda s, softmax: softmax(s, 3) + 0.5,
    "lower triangle": lambda s, softmax: softmax(s, 3).tril(),
    "twice": lambda s, softmax: softmax(softmax(s, 3), 3),
    "first row for all": lambda s, softmax: softmax(s, 3)[:, :, :1].expand(s.shape),
}


def names(table):
    return st.sampled_from(list(table))


@st.composite
def attentions(draw, square=False):
    """Sizes are small, so that they often coincide."""
    batch, heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    keys, size = draw(st.integers(2, 6)), draw(st.integers(2, 4))
    queries = keys if square else draw(st.integers(1, 6))
    return {
        "shapes": [(batch, heads * group, queries, size), *[(batch, heads, keys, n) for n in (size, size + group - 1)]],
        "layouts": [draw(st.permutations(range(4))) for _ in range(3)],
        "matmuls": [draw(names(MATMULS)) for _ in range(2)],
        "repeat": draw(names(REPEATS)),
        "modifiers": draw(st.lists(st.tuples(names(MODIFIERS), names(CONDITIONS)), max_size=3)),
        "softmax": draw(names(SOFTMAXES)),
        "output": draw(st.permutations(range(4))),
    }


def realise(plan, normalise):
    """The program and its arguments."""
    torch.compiler.reset()
    torch.manual_seed(0)
    q, k, v = (
        torch.empty_permuted(shape, layout).normal_()
        for shape, layout in zip(plan["shapes"], plan["layouts"], strict=True)
    )
    group, (first, second) = q.size(1) // k.size(1), (MATMULS[name] for name in plan["matmuls"])

    def program(q, k, v, ids):
        k, v = (REPEATS[plan["repeat"]](x, group) for x in (k, v))
        s, i, j = first(q, k.mT), torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
        for modifier, condition in plan["modifiers"]:
            s = MODIFIERS[modifier](s, CONDITIONS[condition](i, j, ids))
        return second(normalise(s, SOFTMAXES[plan["softmax"]]), v).permute(plan["output"]).contiguous()

    return program, q, k, v, torch.randint(3, (k.size(0), k.size(2)))


@quick
@given(attentions())
def test_attention_fuses(plan):
    assert_fuses(*realise(plan, lambda s, softmax: softmax(s, 3)))


@quick
@given(attentions(), st.sampled_from([torch.sigmoid, lambda s: s.relu().square(), lambda s: s.clamp(-9, 9) / 3]))
def test_weights_with_no_softmax_are_never_wrong(plan, function):
    """Sites with as few keys as features are left alone."""
    plan["shapes"][1:] = [(*shape[:2], 3 * shape[2], shape[3]) for shape in plan["shapes"][1:]]
    backend = run_fused(*realise(plan, lambda s, _: function(s)))
    assert len(backend.calls("attention")) == len(backend.sites)


@quick
@given(attentions(square=True), names(NEAR_MISSES))
def test_a_near_miss_is_never_wrong(plan, miss):
    backend = run_fused(*realise(plan, NEAR_MISSES[miss]))
    assert len(backend.calls("attention")) == sum(site.fused for site in backend.sites)
