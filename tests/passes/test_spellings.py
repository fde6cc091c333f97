"""Programs that mean attention fuse, however they are written."""

import itertools
from math import inf

import pytest
import torch
import torch.nn.functional as F

from support import Recording, assert_declined, assert_fuses, assert_trains, positions, qkv, scores


def future(q, k):
    i, j = positions(q, k)
    return j > i


def causal(q, k):
    return scores(q, k).masked_fill(future(q, k), -inf)


def assert_fuses_whole(program, *args, **options):
    """Besides, no softmax is left in the graph."""
    backend = assert_fuses(program, *args, **options)
    names = [str(getattr(node.target, "__name__", node.target)) for g in backend.graphs for node in g.graph.nodes]
    assert not {"softmax", "log_softmax", "logsumexp", "amax"}.intersection(names)
    return backend


def each(table):
    return pytest.mark.parametrize("spelling", table.values(), ids=table)


CONTRACTIONS = {
    "multiply and sum": lambda q, k, v: (
        (q[..., None, :] * k[:, :, None]).sum(-1).softmax(-1)[..., None] * v[:, :, None]
    ).sum(-2),
    "multiply and sum, keeping axes": lambda q, k, v: (
        v[:, :, None] * (k[:, :, None] * q[..., None, :]).sum(-1, keepdim=True).softmax(-2)
    ).sum(3, keepdim=True),
    "transposed": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "scores transposed back": lambda q, k, v: (k @ q.mT).softmax(2).mT @ v,
    "vectors": lambda q, k, v: (k[0, 0] @ q[0, 0, 0]).softmax(0) @ v[0, 0],
    "tensordot": lambda q, k, v: torch.tensordot(torch.tensordot(q, k[0, 0], ([3], [1])).softmax(-1), v[0, 0], 1),
    "linear": lambda q, k, v: F.linear(F.linear(q, k[0, 0]).softmax(-1), v[0, 0].T),
    "baddbmm twice": lambda q, k, v: torch.baddbmm(
        q[0], torch.baddbmm(k[1, :, None, :, 0], q[0], k[0].mT, alpha=0.5).softmax(-1), v[0], beta=2
    ),
    "keys on a grid": lambda q, k, v: torch.einsum(
        "bhixy,bhxyd->bhid",
        torch.einsum("bhid,bhxyd->bhixy", q, k.unflatten(2, (3, 4))).flatten(-2).softmax(-1).unflatten(-1, (3, 4)),
        v.unflatten(2, (3, 4)),
    ),
    "keys shared by the batch": lambda q, k, v: scores(q, k[:1]).softmax(-1) @ v,
    "queries shared by the batch": lambda q, k, v: scores(q[0], k).softmax(-1) @ v,
    "only values batched": lambda q, k, v: scores(q[0, 0], k[0, 0]).softmax(-1) @ v,
    "rows sliced": lambda q, k, v: causal(q, k).softmax(-1)[:, :, -3:] @ v,
    "keys sliced": lambda q, k, v: causal(q, k)[..., 1::2].softmax(-1) @ v[:, :, ::2],
    "one key": lambda q, k, v: scores(q, k[:, :, :1]).softmax(-1) @ v[:, :, :1],
    "one feature": lambda q, k, v: scores(q[..., :1], k[..., :1]).softmax(-1) @ v[..., :1],
}


@each(CONTRACTIONS)
def test_contractions(spelling):
    assert_fuses_whole(spelling, *qkv(7, 12, size=8))


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("bhij")][::2])
def test_einsum_with_scores_in_any_order(order):
    def program(q, k, v):
        weights = torch.einsum(f"bhid,bhjd->{order}", q, k).softmax(order.index("j"))
        return torch.einsum(f"{order},bhjd->{order.replace('j', 'd')}", weights, v)

    assert_fuses_whole(program, *qkv(4, 4, batch=4, heads=4, size=4))


def shifted(s):
    return (s - s.amax(-1, keepdim=True)).exp()


def normalised(e, eps=0.0):
    return e / (e.sum(-1, keepdim=True) + eps)


def in_place(s):
    s -= s.max(-1, keepdim=True).values
    s.exp_()
    return s.div_(s.sum(-1, keepdim=True))


SOFTMAXES = {
    "shifted": lambda s: normalised(shifted(s)),
    "unshifted": lambda s: normalised(s.exp()),
    "with epsilon": lambda s: normalised(shifted(s), 0.5),
    "plus one": lambda s: normalised(s.exp(), 1.0),
    "by reciprocal": lambda s: s.exp() * s.exp().sum(-1).reciprocal()[..., None],
    "by logsumexp": lambda s: (s - s.logsumexp(-1, keepdim=True)).exp(),
    "by log_softmax": lambda s: s.log_softmax(-1).exp(),
    "softmin": lambda s: F.softmin(-s, -1),
    "shifted first": lambda s: (s - s.amax(-1, keepdim=True)).softmax(-1),
    "shifted by a clamped maximum": lambda s: normalised((s - s.amax(-1, keepdim=True).clamp(min=0)).exp(), 1.0),
    "shifted, then scaled": lambda s: ((s - s.amax(-1, keepdim=True)) * 3).softmax(-1),
    "shifted, then divided": lambda s: normalised(((s - s.amax(-1, keepdim=True)) / 0.7).exp(), 0.5),
    "in base two": lambda s: normalised(s.exp2()),
    "in base two, shifted": lambda s: normalised((s - s.amax(-1, keepdim=True)).exp2(), 0.5),
    "in base two, scaled": lambda s: normalised(((s - s.amax(-1, keepdim=True)) * 1.44).exp2()),
    "in place": in_place,
    "normalised twice": lambda s: normalised(s.softmax(-1), 0.1),
    "sink last": lambda s: F.pad(s, (0, 1)).softmax(-1)[..., :-1],
    "sinks first": lambda s: torch.cat([s.new_ones(*s.shape[:-1], 2), s], -1).softmax(-1)[..., 2:],
}


@each(SOFTMAXES)
@pytest.mark.parametrize("queries", [9, 14], ids=["full rows", "empty rows"])
def test_softmaxes(spelling, queries):
    assert_fuses_whole(lambda q, k, v: spelling(causal(q, k)) @ v, *qkv(queries, 12))


def lowest(s):
    return torch.finfo(s.dtype).min


def assigned(s, hide):
    s[hide.expand_as(s)] = -inf
    return s.softmax(-1)


def assigned_on_last_axes(s, hide):
    s[..., hide] = -inf
    return s.softmax(-1)


def added_in_place(s, hide):
    s += torch.zeros(hide.shape, dtype=s.dtype).masked_fill_(hide, lowest(s))
    return s.softmax(-1)


def relaxed(s):
    """CogView's way to keep float16 from overflowing."""
    return ((s / 32 - (s / 32).amax(-1).unsqueeze(-1)) * 32).softmax(-1)


def replaced(s, hide):
    stored = hide[0, :1].to(s.dtype) + 0.25
    return torch.where(hide.all(-1, True), stored, s.masked_fill(hide, -inf).softmax(-1))


MASKINGS = {
    "lowest, then relaxed": lambda s, hide: relaxed(s + hide.to(s.dtype) * lowest(s)),
    "lowest, in base two": lambda s, hide: normalised(
        ((m := s.masked_fill(hide, lowest(s))) - m.amax(-1, True)).exp2()
    ),
    "empty rows replaced": replaced,
    "empty rows made uniform": lambda s, hide: (
        s.masked_fill(hide, -inf).softmax(-1).masked_fill(hide.all(-1, True), 1 / 12)
    ),
    "assigned": assigned,
    "assigned on the last axes": assigned_on_last_axes,
    "added in place": added_in_place,
    "logarithm": lambda s, hide: (s + (~hide).to(s.dtype).log()).softmax(-1),
    "arithmetic": lambda s, hide: (s * ~hide + hide.to(s.dtype) * lowest(s)).softmax(-1),
    "NaN rows zeroed": lambda s, hide: s.masked_fill(hide, -inf).softmax(-1).nan_to_num(),
    "empty rows zeroed": lambda s, hide: s.masked_fill(hide, -inf).softmax(-1).masked_fill(hide.all(-1, True), 0),
    "lowest, then zeroed": lambda s, hide: s.masked_fill(hide, lowest(s)).softmax(-1).masked_fill(hide, 0),
    "-inf, then zeroed": lambda s, hide: s.masked_fill(hide, -inf).softmax(-1).masked_fill(hide, 0),
    "lowest, then multiplied": lambda s, hide: s.masked_fill(hide, lowest(s)).softmax(-1) * ~hide,
    "exponentials multiplied": lambda s, hide: normalised(s.exp() * ~hide, 1e-3),
    "exponentials zeroed": lambda s, hide: normalised(s.exp().masked_fill(hide, 0)),
}


@each(MASKINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_maskings_with_an_empty_row(spelling, dtype):
    hide = torch.rand(9, 12) < 0.4
    hide[2] = True

    def program(q, k, v):
        return spelling(scores(q, k).to(dtype), hide).to(v.dtype) @ v

    assert_fuses_whole(program, *qkv(9, 12, dtype=dtype))


def test_a_scale_after_the_shift_is_declined_where_a_mask_would_overflow_before_it():
    def program(q, k, v, bias):
        s = scores(q, k) + bias
        return ((s - s.amax(-1, keepdim=True)) * 32).softmax(-1) @ v

    bias = torch.zeros(9, 9)
    bias[2] = lowest(bias)
    assert_declined(program, *qkv(9), bias, because="a reduction of their own row")
    assert_fuses_whole(program, *qkv(9, dtype=torch.float16), bias.half().clamp(min=-1e4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_that_overflows_before_the_shift_is_nan(dtype):
    def program(q, k, v, bias):
        s = (scores(q, k) + bias) * 1.44
        return normalised((s - s.amax(-1, keepdim=True)).exp2()) @ v

    bias = torch.zeros(9, 9, dtype=dtype)
    bias[2] = lowest(bias)
    assert_fuses_whole(program, *qkv(9, dtype=dtype), bias)


DISTANCES = {
    "squared": lambda q, k: -torch.cdist(q, k).square() / 8,
    "plain": lambda q, k: -torch.cdist(q, k),
    "from the keys": lambda q, k: -torch.cdist(k, q).mT.pow(2) / 8,
    "to shared keys": lambda q, k: -(torch.cdist(q, k[0, 0]) ** 2) / 8,
    "to themselves": lambda q, k: -(torch.cdist(k, k) ** 2) / 8,
}


@each(DISTANCES)
@pytest.mark.parametrize("check", [assert_fuses_whole, assert_trains])
def test_distances(spelling, check):
    backend = check(lambda q, k, v: spelling(q, k).softmax(-1) @ v, *qkv(30, 40))
    assert not any("cdist" in str(node.target) for graph in backend.graphs for node in graph.graph.nodes)


NOISES = {
    "normal": lambda s: s + torch.randn(s.shape[-2:]),
    "like the scores": lambda s: s + torch.randn_like(s),
    "uniform, as a mask": lambda s: s.masked_fill(torch.rand(s.shape) < 0.3, -1e9),
    "integers": lambda s: s + torch.randint_like(s, 3),
    "overwritten afterwards": lambda s: (s + (noise := torch.randn(s.shape)), noise.zero_())[0],
    "Gumbel": lambda s: s - torch.empty_like(s).exponential_().log(),
}


@each(NOISES)
def test_a_random_bias_is_drawn_once_and_in_its_place(spelling):
    def program(q, k, v):
        return torch.rand(3), spelling(scores(q, k)).softmax(-1) @ v, torch.rand(3)

    args, backend = [x.requires_grad_() for x in qkv(9, 12)], Recording()
    found = []
    for function in (program, torch.compile(program, backend=backend)):
        torch.manual_seed(1)
        found.append(((results := function(*args)), torch.autograd.grad(results[1].square().sum(), args)))
    torch.testing.assert_close(*found)
    assert [site.fused for site in backend.sites] == [True]


LEARNING = {
    "rows replaced": lambda s, x: torch.where(x[0, :, :, :1] > 0, x[1, :, :1, :1], s.softmax(-1)),
    "a detached maximum": lambda s, x: normalised(((t := s + x[..., :1]) - t.amax(-1, True).detach()).exp2(), 0.5),
    "shifted, then scaled": lambda s, x: relaxed(s + x[..., :1]),
    "in base two": lambda s, x: normalised(((t := s + x[..., :1]) - t.amax(-1, keepdim=True)).exp2(), 0.5),
}


@each(LEARNING)
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(spelling, dynamic):
    def program(q, k, v, x):
        return spelling(causal(q, k), x) @ v

    assert_trains(program, *qkv(9, 12), torch.randn(2, 3, 9, 2), dynamic=dynamic)


def test_zeroed_keys_leave_the_nans_of_a_row_that_another_mask_empties():
    def program(q, k, v, bias, hide):
        return (scores(q, k) + bias).masked_fill(hide, -inf).softmax(-1).masked_fill(hide, 0) @ v

    bias, hide = torch.randn(9, 9), torch.rand(9, 9) < 0.3
    bias[0], bias[1], bias[2, ::2], hide[3] = -inf, lowest(bias), -inf, True
    assert_fuses_whole(program, *qkv(9), bias, hide)


def test_zeroed_rows_drop_their_nans():
    q, k, v = qkv(9)
    q[:, :, 3] = torch.nan
    assert_fuses(lambda q, k, v: scores(q, k).softmax(-1).nan_to_num() @ v, q, k, v)
    assert_fuses(lambda q, k, v: scores(q, k).softmax(-1).masked_fill(q[..., :1].isnan(), 0) @ v, q, k, v)


REPEATS = {
    "repeat_interleave": lambda x: x.repeat_interleave(3, 1),
    "repeat": lambda x: x.repeat(1, 3, 1, 1),
    "tile": lambda x: x.tile(3, 1, 1),
    "expand": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    "cat": lambda x: torch.cat([x] * 3, 1),
    "stack": lambda x: torch.stack([x] * 3, 2).flatten(1, 2),
    "index": lambda x: x[:, torch.arange(6) // 3],
    "index_select": lambda x: x.index_select(1, torch.arange(6) % 2),
    "repeated indices": lambda x: x.index_select(1, torch.arange(2).repeat_interleave(3)),
    "before a transpose": lambda x: x.transpose(1, 2).repeat_interleave(3, 2).transpose(1, 2),
    "before a cast": lambda x: x.float().repeat_interleave(3, 1).to(x.dtype),
}


@each(REPEATS)
def test_repeated_heads_are_not_materialised(spelling):
    def program(q, k, v):
        return causal(q, spelling(k)).softmax(-1) @ spelling(v)

    q, k, v = qkv(7, 12, heads=6, kv_heads=2)
    (graph,) = assert_fuses_whole(program, q, k, v).graphs
    seen = []

    class Watching(torch.fx.Interpreter):
        def run_node(self, node):
            seen.append(super().run_node(node))
            return seen[-1]

    Watching(graph).run(*({"l_q_": q, "l_k_": k, "l_v_": v}[n.name] for n in graph.graph.find_nodes(op="placeholder")))
    assert all(x.numel() < 3 * k.numel() for x in seen if isinstance(x, torch.Tensor))


def lse_before(q, k, v):
    s = causal(q, k)
    gate = s.logsumexp(-1, keepdim=True).sigmoid()
    return gate * (s.softmax(-1) @ v)


def lse_after(q, k, v):
    s = causal(q, k)
    return s.softmax(-1) @ v, s.logsumexp(-1)


def statistics_returned(q, k, v):
    s = causal(q, k)
    peak = s.amax(-1, keepdim=True)
    e = (s - peak).exp()
    return e @ v, peak, e.sum(-1)


@pytest.mark.parametrize("program", [lse_before, lse_after, statistics_returned])
def test_statistics_read_from_outside(program):
    assert_fuses_whole(program, *qkv(7, 12))


def two_values(q, k, v):
    weights = causal(q, k).softmax(-1)
    return weights @ v, weights @ k


def weights_applied_twice(q, k, v):
    weights = causal(q, k).softmax(-1)
    return weights @ (weights @ v)


def two_values_normalised_late(q, k, v):
    e = shifted(causal(q, k))
    total = e.sum(-1, keepdim=True)
    return e @ v / total, e @ k / total


def chained(q, k, v):
    out = (causal(q, k).softmax(-1) @ v).transpose(1, 2).contiguous().transpose(1, 2)
    return causal(out, out).softmax(-1) @ out


def merged_halves(q, k, v):
    parts = [(scores(q, keys), values) for keys, values in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)]
    totals = [s.logsumexp(-1, keepdim=True) for s, _ in parts]
    whole = torch.logaddexp(*totals)
    return sum((s.softmax(-1) @ values) * (total - whole).exp() for (s, values), total in zip(parts, totals))  # noqa: B905


def differential(q, k, v):
    return (causal(q, k).softmax(-1) - 0.3 * scores(k, q).softmax(-1)) @ v


@pytest.mark.parametrize(
    "program", [two_values, weights_applied_twice, two_values_normalised_late, chained, differential]
)
def test_two_sites(program):
    assert_fuses_whole(program, *qkv(12), sites=2)


def test_statistics_of_two_sites_that_meet_before_either_ends():
    assert_fuses(merged_halves, *qkv(12), sites=2)


BIASES = {
    "alibi": lambda i, j, table: table[0, :, None, None] * (j - i).abs(),
    "negative indices": lambda i, j, table: table[j - i].permute(2, 0, 1),
    "gather": lambda i, j, table: table[:, 0].expand(len(i), -1).gather(1, (j - i).clamp(0, 5)),
    "rolled": lambda i, j, table: table[: len(j), 0].roll(3),
    "truncated division": lambda i, j, table: (j - i).div(3, rounding_mode="trunc") + (j - i).fmod(4) + (j - i) % -3,
    "narrow integers": lambda i, j, table: ((j - i) * 40).to(torch.int8) / 100,
    "float64 positions": lambda i, j, table: ((j.double() + 2**30).long() % 3).float(),
    "booleans": lambda i, j, table: (j > i) + (j % 2 == 0),
    "buckets": lambda i, j, table: table[((j - i).abs() + 1).float().log().long(), 1],
}


@each(BIASES)
def test_biases(spelling):
    def program(q, k, v, table):
        return (scores(q, k) + spelling(*positions(q, k), table)).softmax(-1) @ v

    assert_fuses_whole(program, *qkv(7, 12), torch.randn(24, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float32_scalar_tensor_is_not_narrowed_before_it_multiplies(dtype):
    def program(q, k, v, hide, penalty):
        return (scores(q, k) + hide.to(q.dtype) * penalty).softmax(-1) @ v

    assert_fuses(program, *qkv(9, dtype=dtype), torch.arange(9) > 5, torch.tensor(-1e9))


def test_integer_arithmetic_on_a_test_of_the_scores():
    def program(q, k, v, steps):
        s = scores(q, k)
        return (s + ((s > 0).long() + steps)).softmax(-1) @ v

    assert_fuses_whole(program, *qkv(7, 12), torch.randint(3, (7, 12)))


ROUNDINGS = {
    "a bias after the mask is absorbed": (torch.float16, lambda s: s + torch.arange(9, dtype=s.dtype)),
    "a scale overflows float16": (torch.float16, lambda s: s * 2),
    "two scales overflow on the way": (torch.float32, lambda s: s * 2 * 0.25),
}


@pytest.mark.parametrize(("dtype", "after"), ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_row_of_the_lowest_number_is_rounded_as_in_eager(dtype, after):
    def program(q, k, v):
        return after(scores(q, k).masked_fill(q[..., :1] > 0, lowest(q))).softmax(-1) @ v

    args, backend = qkv(9, dtype=dtype), Recording()
    got = torch.compile(program, backend=backend)(*args)
    torch.testing.assert_close(got, program(*args), equal_nan=True, atol=0.03, rtol=0)
    assert backend.calls("attention")


def test_operands_that_are_rounded_and_widened_again_stay_rounded():
    assert_fuses(lambda q, k, v: scores(q, k.bfloat16().to(k.dtype)).softmax(-1) @ v.half().to(v.dtype), *qkv(9))


def test_extreme_scales_stay_where_they_are():
    assert_fuses(lambda q, k, v: ((q * 1e-25) @ (k * 1e-25).mT * 1e25 * 1e25).softmax(-1) @ v, *qkv(9))


def test_narrow_weights_leave_wide_values_their_precision():
    def program(q, k, v):
        return (scores(q, k).softmax(-1).bfloat16()[..., None] * v[:, :, None]).sum(-2)

    q, k, v = qkv(8)
    assert_fuses(program, q * 0, k, v)


def test_a_growing_cache():
    def program(q, k, v, past_k, past_v):
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        return causal(q, k).softmax(-1) @ v, k, v

    assert_fuses_whole(program, *qkv(2), *qkv(20)[1:])
