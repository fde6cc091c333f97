"""Gradients of fused sites against eager's, with the CPU's blockwise backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.utils.checkpoint import checkpoint

import fuseattn
from forms import ABSORBED, FORMS, LEARNED
from fuseattn.ir.analysis.shifts import differentiates_max
from fuseattn.ir.text import parse_spec
from support import Recording, assert_gradients_like_eager, assert_trains, gradients, positions, qkv, scores

inf = math.inf


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def causal_scores(q, k):
    i, j = positions(q, k)
    return scores(q, k).masked_fill(j > i, -inf)


@pytest.mark.parametrize("form", FORMS | LEARNED | ABSORBED)
def test_every_form(form, in_small_blocks):
    q, k, v = qkv(150, 200, heads=4, kv_heads=2, size=32)
    program, extras = (FORMS | LEARNED | ABSORBED)[form](q, k)
    assert_trains(program, q, k, v, *extras)


def by_hand(shift, denominator=lambda e: e.sum(-1, keepdim=True)):
    def program(q, k, v, x):
        s = causal_scores(q, k) + x
        e = (s - shift(s)).exp()
        return e / denominator(e) @ v

    return program


def peak(s):
    return s.amax(-1, keepdim=True)


def peak_under_no_grad(s):
    with torch.no_grad():
        return peak(s)


def weights_under_no_grad(q, k, v, x):
    with torch.no_grad():
        weights = (causal_scores(q, k) + x).softmax(-1)
    return weights @ v


def bias_under_no_grad(q, k, v, x):
    with torch.no_grad():
        bias = x.tril() * 2
    return (scores(q, k) + bias + x).softmax(-1) @ v


def with_statistic(statistic):
    def program(q, k, v, x):
        s = causal_scores(q, k) + x
        return s.softmax(-1) @ v, statistic(s)

    return program


def only_the_statistic(q, k, v, x):
    out, total = with_statistic(lambda s: s.logsumexp(-1))(q, k, v, x)
    return out.detach(), total


def straight_through(q, k, v, x):
    s = scores(q, k)
    return (s + (s.tanh() * x - s).detach()).softmax(-1) @ v


def detached_in_place(q, k, v, x):
    bias = x * 2
    s = scores(q, k) + bias
    return (s * bias.detach_()).softmax(-1) @ v


def looked_up(**options):
    def program(q, k, v, x):
        i, j = positions(q, k)
        return (scores(q, k) + F.embedding((i - j).abs(), x, **options)[..., 0]).softmax(-1) @ v

    return program


def zeroed_rows(q, k, v, x):
    s = causal_scores(q, k)
    return s.softmax(-1).masked_fill(x[:, :1] > 0, 0.0) @ v, s.logsumexp(-1)


STOPPED_OR_UNUSUAL = {
    "maximum": by_hand(peak),
    "maximum detached": by_hand(lambda s: peak(s).detach()),
    "maximum of detached": by_hand(lambda s: peak(s.detach())),
    "maximum under no_grad": by_hand(peak_under_no_grad),
    "no maximum": by_hand(lambda s: 0.0),
    "epsilon": by_hand(peak, lambda e: e.sum(-1, keepdim=True) + 0.3),
    "epsilon, maximum detached": by_hand(lambda s: peak(s).detach(), lambda e: e.sum(-1, keepdim=True) + 0.3),
    "sum detached": by_hand(peak, lambda e: e.sum(-1, keepdim=True).detach()),
    "log_softmax": lambda q, k, v, x: (scores(q, k) * x).log_softmax(-1).exp() @ v,
    "queries detached": lambda q, k, v, x: attend(q.detach() * 2, k, v),
    "keys as data": lambda q, k, v, x: attend(q, k.data, v),
    "values detached": lambda q, k, v, x: attend(q, k, v.detach()),
    "only a bias": lambda q, k, v, x: (scores(q, k).detach() + x).softmax(-1) @ v.detach(),
    "bias detached": lambda q, k, v, x: (scores(q, k) * x + x.T.detach()).softmax(-1) @ v,
    "bias under no_grad": bias_under_no_grad,
    "scores detached": lambda q, k, v, x: (causal_scores(q, k) + x).detach().softmax(-1) @ v,
    "weights detached": lambda q, k, v, x: (causal_scores(q, k) + x).softmax(-1).detach() @ v,
    "weights under no_grad": weights_under_no_grad,
    "straight through": straight_through,
    "detached in place": detached_in_place,
    "table with a padding row": looked_up(padding_idx=0),
    "table scaled by frequency": looked_up(scale_grad_by_freq=True),
    "log-sum-exp of detached": with_statistic(lambda s: s.detach().logsumexp(-1)),
    "log-sum-exp": with_statistic(lambda s: s.logsumexp(-1)),
    "row maximum": with_statistic(peak),
    "row maximum of detached": with_statistic(lambda s: peak(s.detach())),
    "only the log-sum-exp": only_the_statistic,
    "gate on the weights": lambda q, k, v, x: (causal_scores(q, k).softmax(-1) * x[:, :1].relu()) @ v,
    "negative gain": lambda q, k, v, x: (scores(q, k).softmax(-1) * -2) @ v,
    "zeroed rows": zeroed_rows,
    "zero scale": lambda q, k, v, x: (q @ k.mT * 0.0 + x).softmax(-1) @ v,
    "shared operands": lambda q, k, v, x: attend(q, k[:1], q[:, :1]),
    "checkpoint": lambda q, k, v, x: checkpoint(attend, q, k, v, use_reentrant=False),
    "sdpa": lambda q, k, v, x: F.scaled_dot_product_attention(q, k, v, x.masked_fill(x[:, :1] > 0, -inf)),
}


@pytest.mark.parametrize("program", STOPPED_OR_UNUSUAL.values(), ids=STOPPED_OR_UNUSUAL)
def test_gradients_flow_where_they_do_in_eager(program):
    assert_trains(program, *qkv(12), torch.randn(12, 12))


def softmax_plus_one(q, k, v, x):
    s = causal_scores(q, k) * x
    shift = peak(s).clamp(min=0)
    e = (s - shift).exp()
    return e / (e.sum(-1, keepdim=True) + (-shift).exp()) @ v


def difference(q, k, v, x):
    return (scores(q, k).softmax(-1) - x * scores(k, q).softmax(-1)) @ v


@pytest.mark.parametrize(
    "program, sites", [(softmax_plus_one, 1), (STOPPED_OR_UNUSUAL["no maximum"], 1), (difference, 2)]
)
def test_a_maximum_that_cancels_costs_no_second_pass(program, sites):
    backend = assert_trains(program, *qkv(12), torch.tensor(0.7), sites=sites)
    assert not any(differentiates_max(parse_spec(call.args[5])) for call in backend.calls("trainable_attention"))


def test_tied_maxima_share_their_gradient():
    q, k, v = qkv(12)
    assert_trains(with_statistic(peak), q * 0, k, v, torch.zeros(12, 12))


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "atan", "sin", "cos")},
    **{name: getattr(F, name) for name in ("relu", "elu", "leaky_relu", "silu", "softplus", "logsigmoid", "hardtanh")},
    **{
        name: lambda x, name=name: getattr(torch, name)(x.abs() + 0.5)
        for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
    },
    "clamp": lambda x: x.clamp(0, 1) + x.clamp(min=x * 2),
    "maximum": lambda x: torch.maximum(x, torch.minimum(x * 2, x.new_ones(()))),
    "power": lambda x: (x.abs() + 0.5) ** x,
    "quotient": lambda x: x / (x * x + 1),
    "steps": lambda x: x.floor() * x + x.round(),
    "root of a clamp": lambda x: (x - 0.1).clamp(min=0).sqrt(),
    "root of a fill": lambda x: x.masked_fill(x < 0.3, 0.0) ** 0.3,
    "choice": lambda x: torch.where(x > 0, x * 3, x * x),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_derivatives(function):
    """The bias lands on the kinks too, where each spelling has a gradient of its own."""
    bias = torch.randint(-4, 5, (9, 9)) / 2
    assert_trains(lambda q, k, v, x: (function(scores(q, k) / 3) + function(x)).softmax(-1) @ v, *qkv(9), bias)


def test_a_difference_of_two_softmaxes():
    def program(q, k, v, weight):
        return (scores(q, k).softmax(-1) - weight * scores(k, q).softmax(-1)) @ v

    assert_trains(program, *qkv(9), torch.tensor(0.0), sites=2)


def test_dynamic_shapes():
    program, _ = LEARNED["forgetting"](*qkv()[:2])
    backend = Recording()
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for length in (9, 21):
        assert_gradients_like_eager(compiled, program, (*qkv(length), torch.randn(2, 3, length)))
    assert [site.fused for site in backend.sites] == [True]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@torch.compiler.allow_in_graph
def doubled_unseen(x):
    return Doubled.apply(x)


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 2)
    return x


def written_as_data(x):
    x.data.mul_(2)
    return x


def written_under_no_grad(x):
    with torch.no_grad():
        x.mul_(2)
    return x


@pytest.mark.parametrize("change", [Doubled.apply, doubled_unseen, hooked, written_as_data, written_under_no_grad])
@pytest.mark.parametrize("place", ["queries", "bias", "scores"])
def test_a_gradient_that_is_not_the_derivative(change, place):
    def program(q, k, v, bias):
        s = (change(q * 2) if place == "queries" else q) @ k.mT + (change(bias * 2) if place == "bias" else bias)
        return (change(s) if place == "scores" else s).softmax(-1) @ v

    backend = Recording()
    q, k, v = qkv(9)
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, (q / 4, k, v, torch.randn(9, 9)))
    assert [site.fused for site in backend.sites] == [place != "scores"]


def writes_afterwards(q, k, v, bias):
    k = k.clone()
    out = ((q @ (k * 0.25).mT) + bias).softmax(-1) @ v
    k.add_(1)
    bias.neg_()
    return out.mul_(2), k


@pytest.mark.parametrize("backend", [Recording(), "fuseattn"])
def test_writes_before_the_backward_pass(backend):
    def step(function, q, k, v):
        bias = torch.linspace(-2, 2, 81).view(9, 9).sin()
        out, k = function(q, k, v, bias)
        return out.add_(1), k, bias

    compiled, args = torch.compile(writes_afterwards, backend=backend), qkv(9)
    torch.testing.assert_close(*(gradients(lambda *x, f=f: step(f, *x), args) for f in (compiled, writes_afterwards)))


def test_the_result_may_be_overwritten_outside_the_graph():
    compiled, args = torch.compile(attend, backend="fuseattn"), qkv(9)
    torch.testing.assert_close(*(gradients(lambda *x, f=f: f(*x).mul_(3), args) for f in (compiled, attend)))


def test_autocast():
    def program(q, k, v, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return (scores(q, k) + bias).softmax(-1) @ v

    backend, args = Recording(), (*qkv(20), torch.randn(3, 20, 20))
    got, exact = gradients(torch.compile(program, backend=backend), args)[1], gradients(program, args)[1]
    torch.testing.assert_close(got, exact, atol=0.05, rtol=0.02)
    assert len(backend.calls("trainable_attention")) == 1


def test_a_statistic_that_learns_beside_a_result_that_does_not():
    def program(q, k, v):
        s = scores(q, k)
        total, weights = s.logsumexp(-1), s.softmax(-1)
        with torch.no_grad():
            return weights @ v, total

    backend = Recording()
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, qkv(9))
    assert "gradients are off for its result" in backend.sites[0].reason


def test_a_second_derivative_is_an_error():
    args = [x.requires_grad_() for x in qkv(9)]
    fused, _ = fuseattn.fuse(fx.symbolic_trace(attend), args)
    (first,) = torch.autograd.grad(fused(*args).square().sum(), args[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.square().sum().backward()


def test_what_is_saved_grows_linearly():
    def saved_bytes(length):
        storages = {}
        compiled = torch.compile(lambda q, k, v: causal_scores(q, k).softmax(-1) @ v, backend=Recording())
        args = [x.requires_grad_() for x in qkv(length, batch=1, heads=1)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.update({x.data_ptr(): x.nbytes}), id):
            compiled(*args)
        return sum(storages.values())

    assert saved_bytes(1000) == 10 * saved_bytes(100) > 0


IGNORING = {
    "baddbmm": lambda q, k, bias: torch.baddbmm(bias, q, k.mT, beta=0, alpha=0.25),
    "addmm": lambda q, k, bias: torch.addmm(bias, q[0], k[0].T, beta=0, alpha=0.25),
    "where": lambda q, k, bias: torch.where(torch.ones(9, 9, dtype=torch.bool), q @ k.mT, bias),
    "cut off": lambda q, k, bias: q @ k.mT + torch.cat([q.new_zeros(9, 9), bias], 1)[:, :9],
}


@pytest.mark.parametrize("alone", [False, True], ids=["all learn", "only the bias learns"])
@pytest.mark.parametrize("spelling", IGNORING)
def test_a_bias_that_is_ignored_gets_zeros(spelling, alone):
    def program(q, k, v, bias):
        return IGNORING[spelling](q, k, bias).softmax(-1) @ v[0]

    backend, bias = Recording(), torch.full((9, 9), torch.nan, requires_grad=True)
    args = [*(x[0].requires_grad_(not alone) for x in qkv(9)), bias]
    got, want = torch.compile(program, backend=backend)(*args), program(*args)
    leaves = [x for x in args if x.requires_grad]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), leaves)) for out in (got, want)))
    assert [site.fused for site in backend.sites] == [True]
