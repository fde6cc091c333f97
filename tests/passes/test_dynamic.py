"""Symbolic sizes fuse, and one graph serves them all."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

from support import Recording, assert_like_eager, positions, qkv, scores

# Queries, keys and batch.
SIZES = [(9, 13, 5), (20, 33, 7), (11, 600, 2), (17, 17, 3)]


def assert_one_graph(program, examples, sites=1):
    backend = Recording()
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for args in examples:
        assert_like_eager(compiled(*args), program, args)
    assert [site.reason for site in backend.sites] == [None] * sites
    assert len(backend.graphs) == 1
    return backend


def causal(q, k, v):
    i, j = positions(q, k)
    return scores(q, k).masked_fill(j > i, -inf).softmax(-1) @ v


def triangle(q, k, v):
    s = scores(q, k)
    return (s + torch.full(s.shape[-2:], -inf).triu(k.size(2) - q.size(2) + 1)).softmax(-1) @ v


def sink(q, k, v):
    return F.pad(scores(q, k), (0, 1)).softmax(-1)[..., :-1] @ v


def merged_batch(q, k, v):
    out = torch.bmm(torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1), v.flatten(0, 1))
    return out.unflatten(0, q.shape[:2]).transpose(1, 2).flatten(2)


def appended(q, k, v):
    return causal(q, torch.cat([k, q], 2), torch.cat([v, q], 2))


def by_hand(q, k, v):
    s = scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e @ v / e.sum(-1, keepdim=True), s.logsumexp(-1)


def scaled_by_length(q, k, v):
    return (scores(q, k) / k.size(2)).softmax(-1) @ v


def padded(q, k, v):
    return (scores(q, k) + (k[:, :1, None, :, 0] > 1) * torch.finfo(q.dtype).min).softmax(-1) @ v


def torchs_own(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "program", [causal, triangle, sink, merged_batch, appended, by_hand, scaled_by_length, padded, torchs_own]
)
def test_lengths_and_batch(program):
    assert_one_graph(program, [qkv(queries, keys, batch=batch) for queries, keys, batch in SIZES])


@pytest.mark.parametrize("repeat", [lambda x: x.repeat_interleave(2, 1), lambda x: x.repeat(1, 2, 1, 1)])
def test_grouped_heads(repeat):
    examples = [qkv(queries, keys, batch=batch, heads=6, kv_heads=3) for queries, keys, batch in SIZES]
    assert_one_graph(lambda q, k, v: causal(q, repeat(k), repeat(v)), examples)


def test_sizes_that_are_equal_by_chance():
    def program(q, k, v, hide):
        return scores(q, k).masked_fill(hide, -inf).softmax(-1) @ v

    assert_one_graph(program, [(*qkv(n, batch=h, heads=h), torch.rand(h, 1, n) < 0.3) for n, h in ((9, 2), (12, 3))])


def test_an_integer_argument():
    def program(q, k, v, window):
        i, j = positions(q, k)
        return scores(q, k).masked_fill((i - j).abs() > window, -inf).softmax(-1) @ v

    assert_one_graph(program, [(*qkv(9), window) for window in (4, 5, 100)])


def test_a_float_argument_is_never_stale():
    def program(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    backend, args = Recording(), qkv(9)
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for scale in (0.5, 0.25, -1.0):
        assert_like_eager(compiled(*args, scale), program, (*args, scale))
    assert all(site.fused for site in backend.sites)


def test_a_sliced_buffer_and_a_table():
    def program(q, k, v, buffer, table):
        i, j = positions(q, k)
        s = scores(q, k) + table[(j - i).clamp(-3, 3) + 3]
        return s.masked_fill(~buffer[k.size(2) - q.size(2) : k.size(2), : k.size(2)], -inf).softmax(-1) @ v

    constants = torch.ones(40, 40).tril().bool(), torch.randn(7)
    assert_one_graph(program, [(*qkv(queries, keys), *constants) for queries, keys in ((9, 13), (20, 33))])


def test_a_table_that_the_length_outgrows():
    def program(q, k, v, table):
        return (scores(q, k) + table[torch.arange(k.size(2))]).softmax(-1) @ v

    table = torch.randn(12)
    compiled = torch.compile(program, backend=Recording(), dynamic=True)
    compiled(*qkv(9), table)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(*qkv(13), table)


def test_a_size_that_depends_on_the_data():
    def program(q, k, v):
        kept = k[0, 0, :, 0] > 0
        return scores(q, k[:, :, kept]).softmax(-1) @ v[:, :, kept]

    backend, args = Recording(), qkv(9)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_like_eager(torch.compile(program, backend=backend)(*args), program, args)
    assert [site.reason for site in backend.sites] == ["a size depends on the data"]
