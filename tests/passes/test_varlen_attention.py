"""Calls of `varlen_attn` are taken over. torch runs them only on a GPU, so on a CPU each sequence is computed alone."""

import itertools
import math

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import fuseattn
from support import Recording, assert_gradients_like_eager, gradients, positions, scores

WINDOWS = [(-1, -1), (-1, 0), (5, 0), (3, 4), (-1, 2), (2, -1)]
LENGTHS = {"equal": ([9, 0, 40, 1, 23],) * 2, "unequal": ([9, 3, 40, 0, 5], [30, 0, 12, 7, 5])}


def bounds_of(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_by_one(q, k, v, lengths, window):
    results = []
    for parts in zip(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1]), strict=True):
        q, k, v = (part.transpose(0, 1) for part in parts)
        i, j = positions(q, k)
        before, after = (math.inf if side < 0 else side for side in window)
        visible = (j >= i - before) & (j <= i + after)
        s, is_empty = scores(q, k).masked_fill(~visible, -1e30), ~visible.any(-1, keepdim=True)
        out = s.softmax(-1).masked_fill(is_empty, 0) @ v
        results.append((out.transpose(0, 1), s.detach().logsumexp(-1).masked_fill(is_empty[:, 0], math.inf)))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def packed(lengths, window, device="cpu", **options):
    bounds, longest = [bounds_of(some, device) for some in lengths], [*map(max, lengths)]
    return lambda q, k, v: varlen_attn(q, k, v, *bounds, *longest, window_size=window, **options)


def operands(lengths, size=16, **placement):
    return [torch.randn(sum(lengths[n]), 3, size, **placement) for n in (0, 1, 1)]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_results_and_gradients(lengths, window):
    backend, args = Recording(), operands(lengths)
    compiled = torch.compile(packed(lengths, window), backend=backend)
    assert_gradients_like_eager(compiled, lambda *args: one_by_one(*args, lengths, window)[0], args)
    assert [site.fused for site in backend.sites] == [True]


def test_the_log_sum_exp_at_other_lengths_and_beside_unused_tokens():
    def program(q, k, v, query_bounds, key_bounds):
        return varlen_attn(q, k, v, query_bounds, key_bounds, 64, 64, window_size=(-1, 0), return_aux=AuxRequest(True))

    backend = Recording()
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for lengths in (LENGTHS["unequal"], ([20, 7, 1], [33, 7, 4])):
        args = operands(lengths)
        out, lse = compiled(*(torch.cat([x, x[:6]]) for x in args), *map(bounds_of, lengths))
        torch.testing.assert_close((out[:-6], lse[:, :-6]), one_by_one(*args, lengths, (-1, 0)))
        assert not out[-6:].any()
    assert [site.fused for site in backend.sites] == [True]


def test_layers_share_one_schedule(planned_for_a_gpu):
    lengths = ([300, 500],) * 2
    attend, backend = packed(lengths, (-1, 0)), Recording()
    q, k, v = operands(lengths)
    got = torch.compile(lambda q: attend(attend(q, k, v), k, v), backend=backend)(q)
    torch.testing.assert_close(got, one_by_one(one_by_one(q, k, v, lengths, (-1, 0))[0], k, v, lengths, (-1, 0))[0])
    assert (len(backend.calls("attention")), len(backend.calls("tile_schedule"))) == (2, 1)


def test_the_search_for_a_sequence_reads_no_view():
    """On a GPU, Inductor would search from the start of the view's base."""
    backend, lengths = Recording(), LENGTHS["equal"]
    torch.compile(packed(lengths, (-1, -1)), backend=backend)(*operands(lengths))
    (search,) = backend.graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.searchsorted.Tensor)
    assert search.args[0].target is torch.ops.aten._to_copy.default


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (70, 30)], ids=str)
def test_against_torchs_kernel(window):
    lengths = [900, 30, 400, 1, 55], [1300, 0, 120, 70, 55]
    program = packed(lengths, window, "cuda", return_aux=AuxRequest(True))
    args = operands(lengths, 64, device="cuda", dtype=torch.float16)
    compiled = torch.compile(program, backend="fuseattn", options={"strict": True})  # Inductor finds the sequences
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), program(*args), atol=3e-3, rtol=3e-3)
    got, want = (gradients(lambda *x, call=call: call(*x)[0], args)[1] for call in (compiled, program))
    torch.testing.assert_close(got, want, atol=2e-2, rtol=1e-2)
    assert [site.fused for site in fuseattn.explain(program, *args).sites] == [True]
