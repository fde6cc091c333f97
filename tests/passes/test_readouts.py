"""Other readers of the weights or scores, which get a statistic of the kernel or a second pass."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseattn
from support import Recording, assert_declined, assert_fuses, assert_trains, positions, qkv, run_fused, scores

LOWEST = torch.finfo(torch.float32).min

# Each takes the weights, the scores and a number for each key. With it is the operator that it needs, if any.
READERS = {
    "the mass of each key": (lambda p, s, x: p.sum(2), "weight_sums"),
    "a detached mass": (lambda p, s, x: p.detach().sum(-2, keepdim=True), "weight_sums"),
    "its mean over heads too": (lambda p, s, x: p.mean((1, 2)), "weight_sums"),
    "entropy": (lambda p, s, x: -(p * (p + 1e-6).log()).sum(-1), "weight_sums"),
    "an expected number": (lambda p, s, x: (p * x).mean(-1, keepdim=True), "weight_sums"),
    "all the squares": (lambda p, s, x: p.square().sum(), "weight_sums"),
    "after views": (lambda p, s, x: p.flatten(0, 1).transpose(1, 2).unsqueeze(0).sum(-1), "weight_sums"),
    "the mass from the last queries": (lambda p, s, x: p[:, :, -5:, :-3].sum(2), "weight_sums"),
    "each head's largest score": (lambda p, s, x: s.detach().amax((0, 2, 3)), None),
    "the largest of all": (lambda p, s, x: s.max(), None),
    "the total of each head": (lambda p, s, x: p.sum((2, 3)), None),
    "the weights": (lambda p, s, x: p, "weights"),
    "the scores": (lambda p, s, x: s, "weights"),
    "a view of them": (lambda p, s, x: p.mT[1], "weights"),
    "their mean over heads": (lambda p, s, x: p.mean(1), "weights"),
    "a few rows": (lambda p, s, x: p[:, :, 3:7].clone(), "weights"),
    "one row of one sequence": (lambda p, s, x: p[1, :, -1].cumsum(-1), "weights"),
    "the largest weights": (lambda p, s, x: p.amax(2), "weights"),
    "a count": (lambda p, s, x: (p > 0.1).sum(-1).float() + p.sum(-1), "weights"),
}


def reading(read, fill=-inf, hide=lambda i, j: j > i):
    def program(q, k, v, x):
        k, v = (t.repeat_interleave(2, 1) for t in (k, v))
        s = scores(q * 0.5, k).masked_fill(hide(*positions(q, k)), fill)
        p = s.softmax(-1)
        extra = read(p, s, x)
        return p @ v, extra

    return program


def arguments(**placement):
    return *qkv(21, 34, heads=4, kv_heads=2, **placement), torch.randn(34, **placement)


@pytest.mark.parametrize("read, operator", READERS.values(), ids=READERS)
def test_results_and_gradients(read, operator):
    backend = assert_fuses(reading(read), *arguments())
    assert [name for name in ("weight_sums", "weights") if backend.calls(name)] == [operator] * bool(operator)
    assert not any("matmul" in str(node.target) for node in backend.graphs[0].graph.nodes)
    assert_trains(reading(read), *arguments())


@pytest.mark.parametrize("fill", [-inf, LOWEST])
@pytest.mark.parametrize("name", ["the mass of each key", "entropy", "the weights"])
def test_rows_that_hide_every_key(name, fill):
    assert_fuses(reading(READERS[name][0], fill, lambda i, j: j > i - 20), *arguments())


def test_zero_times_the_logarithm_of_zero_stays_nan():
    assert_fuses(reading(lambda p, s, x: (p * p.log()).sum(-1)), *arguments())


@pytest.mark.parametrize("name", ["its mean over heads too", "the mass from the last queries", "the weights"])
def test_dynamic_shapes_in_bfloat16(name):
    assert_trains(reading(READERS[name][0]), *arguments(dtype=torch.bfloat16), dynamic=True)


@pytest.mark.parametrize("name", ["the mass of each key", "entropy", "each head's largest score", "a few rows"])
def test_memory_is_linear_in_the_length(name):
    def peak(length):
        args = *qkv(length, heads=4, kv_heads=2, device="meta"), torch.empty(length, device="meta")
        return fuseattn.explain(reading(READERS[name][0]), *args).sites[0].peak_bytes_after

    assert peak(40_960) < 11 * peak(4096)


def test_a_second_pass_skips_tiles(planned_for_a_gpu):
    args = *qkv(600, heads=2, kv_heads=1, batch=1), torch.randn(600)
    (call,) = assert_fuses(reading(READERS["the mass of each key"][0], LOWEST), *args).calls("weight_sums")
    assert call.args[-1] == [128, 128]


def test_returned_weights_keep_their_aliases_and_may_be_written_to():
    def program(q, k, v):
        p = scores(q, k).softmax(-1)
        out, row = p @ v, p[0]
        p.mul_(2)
        return out, p, row

    _, p, row = torch.compile(program, backend=Recording(strict=True))(*qkv())
    assert row.data_ptr() == p.data_ptr()
    assert_fuses(program, *qkv())


def test_dropped_weights_are_those_that_the_result_used():
    def program(q, k, v):
        p = F.dropout(scores(q, k).softmax(-1), 0.3)
        return p @ v, p, p.sum(2)

    q, k, v = qkv()
    out, p, mass = torch.compile(program, backend=Recording(strict=True))(q, k, v)
    torch.testing.assert_close((out, mass), (p @ v, p.sum(2)))
    assert 0.27 < (p == 0).float().mean() < 0.33


@torch.library.custom_op("readouts::log", mutates_args=())
def log(x: torch.Tensor) -> torch.Tensor:
    return x.sum()


log.register_fake(lambda x: x.new_empty(()))


def test_an_opaque_reader_must_come_after_the_second_matmul():
    def program(q, k, v, is_early):
        p = scores(q, k).softmax(-1)
        return (log(p), p @ v) if is_early else (p @ v, log(p))

    assert_fuses(program, *qkv(), False)
    assert_declined(program, *qkv(), True, because="before the second matmul")


@pytest.mark.parametrize("average", [False, True])
def test_multihead_attention_that_gives_its_weights(average):
    layer, x = nn.MultiheadAttention(32, 2, batch_first=True).eval(), torch.randn(2, 19, 32)
    with torch.no_grad():
        got = torch.compile(layer, backend=Recording(strict=True))(x, x, x, average_attn_weights=average)
        torch.testing.assert_close(got, layer(x, x, x, average_attn_weights=average))


@pytest.mark.parametrize(
    "read, fuses",
    [
        (lambda p, out: (p * p.mT).sum(-1), True),
        (lambda p, out: p[:, :, :4] * p[:, :, 4:8], False),
        (lambda p, out: (p + out.sum(-1, keepdim=True)).sum(2), False),
        (lambda p, out: p.topk(3).values, True),
    ],
    ids=["its transpose", "other rows", "a later tensor", "the largest three"],
)
def test_what_a_second_pass_cannot_express_is_never_wrong(read, fuses):
    def program(q, k, v):
        p = scores(q, k).softmax(-1)
        out = p @ v
        return out, read(p, out)

    assert [site.fused for site in run_fused(program, *qkv()).sites] == [fuses]
