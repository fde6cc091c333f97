"""Every softmax that feeds a matmul is a site, and so is every call of torch's other attention. Routers are not."""

import inspect
import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import fuseattn
from fuseattn.passes.listing import causes as listing
from fuseattn.passes.listing.outline import Outline
from support import Recording, assert_declined, assert_fuses, qkv, run_fused, scores

pytestmark = pytest.mark.filterwarnings("error::fuseattn.FallbackWarning", "ignore:The PyTorch API of nested tensors")

QUERIES, KEYS, HEADS, SIZE, EXPERTS = 8, 10, 3, 16, 4
CONVOLUTION, ACROSS_HEADS = nn.Conv2d(HEADS, HEADS, 1), nn.Linear(HEADS, HEADS)
ENERGY, PROJECTION, GATE = nn.Linear(SIZE, 1), nn.Linear(SIZE, SIZE), nn.Linear(SIZE, EXPERTS)
EXPERT_WEIGHTS = torch.randn(EXPERTS, SIZE, SIZE)


def sites_of(program, *args):
    with torch.no_grad():
        return fuseattn.explain(program, *(args or qkv(QUERIES, KEYS))).sites


def attend(q, k, v):
    return scores(q, k).softmax(-1) @ v


def talking(x, bias=ACROSS_HEADS.bias):
    return F.linear(x.permute(0, 2, 3, 1), ACROSS_HEADS.weight, bias).permute(0, 3, 1, 2)


def pairs(q, k):
    return q[..., None, :] + k[..., None, :, :]


def chosen(rows, indices):
    return rows.gather(-2, indices[..., None].expand(*indices.shape, rows.shape[-1]))


def top_keys(q, k, v):
    weights, indices = scores(q, k).softmax(-1).topk(3)
    return (weights[..., None] * chosen(v[:, :, None].expand(-1, -1, QUERIES, -1, -1), indices)).sum(-2)


def broken(x):
    torch._dynamo.graph_break()
    return x


def break_after_the_softmax(q, k, v):
    weights = scores(q, k).softmax(-1)
    torch._dynamo.graph_break()
    return weights @ v


def skewed(q, k, v):
    """As a sliding window in chunks does."""
    weights = F.pad(scores(q, k).softmax(-1), (0, 1)).flatten(-2)[..., : QUERIES * KEYS]
    return weights.unflatten(-1, (QUERIES, KEYS)) @ v


LISTED = {
    "talking heads": (lambda q, k, v: talking(talking(scores(q, k)).softmax(-1)) @ v, "mixed across heads"),
    "talking heads with no bias": (
        lambda q, k, v: talking(talking(scores(q, k), None).softmax(-1), None) @ v,
        "mixed across heads",
    ),
    "talking heads by einsum": (
        lambda q, k, v: torch.einsum("gh,bhqk->bgqk", ACROSS_HEADS.weight, scores(q, k).softmax(-1)) @ v,
        "mixed across heads",
    ),
    "convolved weights": (lambda q, k, v: CONVOLUTION(scores(q, k).softmax(-1)) @ v, "mixed by a convolution"),
    "convolved scores": (lambda q, k, v: CONVOLUTION(scores(q, k)).softmax(-1) @ v, "come from a convolution"),
    "distances of projections": (lambda q, k, v: (-torch.cdist(PROJECTION(q), k)).softmax(-1) @ v, "from cdist"),
    "additive": (lambda q, k, v: ENERGY(pairs(q, k).tanh())[..., 0].softmax(-1) @ v, "once for each key"),
    "additive with no layer": (lambda q, k, v: pairs(q, k).tanh().sum(-1).softmax(-1) @ v, "a sum over features"),
    "pooling": (lambda q, k, v: (ENERGY(k).softmax(-2) * v).sum(-2), "once for each key"),
    "stored scores": (lambda q, k, v: q[0, 0, :, :KEYS].softmax(-1) @ v, "do not come from a matmul"),
    "one query of stored scores": (lambda q, k, v: q[:, :, :1, :KEYS].softmax(-1) @ v, "do not come from a matmul"),
    "hard gumbel": (lambda q, k, v: F.gumbel_softmax(scores(q, k), hard=True) @ v, "scatter"),
    "summed by a matmul": (lambda q, k, v: (e := scores(q, k).exp()) @ v / (e @ torch.ones(KEYS, 1)), "written out"),
    "top keys": (top_keys, "pass through topk"),
    "skewed": (skewed, "rearranged"),
    "graph break after the softmax": (break_after_the_softmax, "the graph ends"),
    "graph break before it": (lambda q, k, v: broken(scores(q, k)).softmax(-1) @ v, "do not come from a matmul"),
    "checkpoint to the softmax": (
        lambda q, k, v: checkpoint(lambda: scores(q, k).softmax(-1), use_reentrant=False) @ v,
        "boundary of a subgraph",
    ),
    "checkpoint of the scores": (
        lambda q, k, v: checkpoint(scores, q, k, use_reentrant=False).softmax(-1) @ v,
        "boundary of a subgraph",
    ),
    "cond": (lambda q, k, v: torch.cond(q.sum() > 0, attend, lambda q, k, v: -q, (q, k, v)), "inside torch.cond"),
    "while_loop": (
        lambda q, k, v: while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, attend(x, k, v)), (torch.tensor(0), q)),
        "inside while_loop",
    ),
    "map": (lambda q, k, v: map_rows(lambda x: attend(x, k[0], v[0]), q), "inside map"),
    "scan of SDPA": (
        lambda q, k, v: scan(lambda n, x: (n + 1, F.scaled_dot_product_attention(x, k[0], v[0])), torch.ones(1), q),
        "inside scan",
    ),
    "flex_attention in a cond": (
        lambda q, k, v: torch.cond(q.sum() > 0, lambda: flex_attention(q, k, v), lambda: -q),
        "inside torch.cond",
    ),
}


@pytest.mark.parametrize(("program", "because"), LISTED.values(), ids=LISTED)
def test_listed_with_its_cause_a_line_and_a_hint(program, because):
    (site,) = sites_of(program)
    assert not site.fused and because in site.reason
    assert site.hint and Path(site.source.rpartition(":")[0]) == Path(__file__)


FUSED = {
    "exp of log_softmax": lambda q, k, v: scores(q, k).log_softmax(-1).exp() @ v,
    "one head's weights for all": lambda q, k, v: (scores(q[:, :1], k[:, :1]).softmax(-1) * q[..., :1, :1]) @ v,
}


@pytest.mark.parametrize("program", FUSED.values(), ids=FUSED)
def test_relatives_that_fuse(program):
    assert_fuses(program, *qkv(QUERIES, KEYS))


def experts(x):
    return torch.einsum("...d,edf->...ef", x, EXPERT_WEIGHTS)


def softmax_then_top(x):
    weights, indices = GATE(x).softmax(-1).topk(2)
    return (weights[..., None] / weights.sum(-1)[..., None, None] * chosen(experts(x), indices)).sum(-2)


def top_then_softmax(x):
    logits, indices = F.linear(x, GATE.weight).topk(2)
    return (logits.softmax(-1)[..., None, :] @ chosen(experts(x), indices))[..., 0, :]


def with_a_balancing_loss(x):
    weights = F.linear(x, GATE.weight).softmax(-1)
    load = F.one_hot(weights.argmax(-1), EXPERTS).float().mean((0, 1, 2))
    return (weights[..., None] * experts(x)).sum(-2) + load @ weights.mean((0, 1, 2))


def dispatched(x):
    """Each expert has two slots, which all tokens' weights sum over."""
    tokens = x[0, 0]
    weights = GATE(tokens).softmax(-1)
    slots = F.one_hot(weights.argmax(-1) * 2, EXPERTS * 2).float().view(-1, EXPERTS, 2)
    results = torch.einsum("tec,td->ecd", slots, tokens) @ EXPERT_WEIGHTS
    return torch.einsum("tec,ecd->td", weights[..., None] * slots, results)


def split_attention(x):
    gates = CONVOLUTION(x.mean((2, 3), keepdim=True)).softmax(1)
    return (gates * x).sum(1)


LOOKALIKES = {
    "dense router": lambda x: (GATE(x).softmax(-1)[..., None] * experts(x)).sum(-2),
    "softmax, then top experts": softmax_then_top,
    "top experts, then softmax": top_then_softmax,
    "balancing loss": with_a_balancing_loss,
    "dispatch and combine": dispatched,
    "loop over experts": lambda x: sum(GATE(x).softmax(-1)[..., n, None] * (x @ EXPERT_WEIGHTS[n]) for n in range(2)),
    "expanded gates": lambda x: GATE(x).softmax(-1)[..., :1].expand_as(x) * x,
    "one token": lambda x: GATE(x[0, 0, :1]).softmax(-1) @ experts(x[0, 0, 0]),
    "router in a cond": lambda x: torch.cond(x.sum() > 0, softmax_then_top, torch.neg, (x,)),
    "router before a graph break": lambda x: broken(GATE(x).softmax(-1))[..., :1] * x,
    "expected class": lambda x: (GATE(x).softmax(-1) @ GATE.bias)[..., None] * x,
    "learned mix of layers": lambda x: (GATE.bias.softmax(0)[:, None] * experts(x)).sum(-2),
    "branches of a convolution": split_attention,
    "exponential that nothing normalises": lambda x: (e := PROJECTION(x).exp()) + e.sum() / 8,
}


@pytest.mark.parametrize("layer", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_not_listed(layer):
    assert sites_of(lambda q, k, v: PROJECTION(layer(q))) == []


def test_strict_passes_a_mixture_of_experts_whose_attention_fuses():
    def program(q, k, v):
        return attend(top_then_softmax(softmax_then_top(attend(q, k, v))), k, v)

    with torch.no_grad():
        torch.compile(program, backend=(backend := Recording(strict=True)))(*qkv(QUERIES, KEYS))
    assert [site.fused for site in backend.sites] == [True, True]


def test_a_softmax_that_merges_two_attentions_is_no_third():
    def program(q, k, v):
        halves = [scores(q, half) for half in k.chunk(2, -2)]
        results = torch.stack([s.softmax(-1) @ half for s, half in zip(halves, v.chunk(2, -2), strict=True)])
        return (torch.stack([s.logsumexp(-1) for s in halves]).softmax(0)[..., None] * results).sum(0)

    assert [site.fused for site in sites_of(program)] == [True, True]


def test_one_wide_query_is_not_taken_for_a_router():
    (site,) = sites_of(attend, torch.randn(1, 2048), torch.randn(KEYS, 2048), torch.randn(KEYS, 2048))
    assert "head size of 2048" in site.reason


def mixed(q, k, v):
    q = (-torch.cdist(attend(q, k, v), k)).softmax(-1) @ v
    return attend(torch.cond(q.sum() > 0, attend, lambda q, k, v: -q, (q, k, v)), k, v)


def outcomes(sites):
    return [site.fused or next(name for name in ("cdist", "cond") if name in site.reason) for site in sites]


@pytest.mark.parametrize("dynamic", [False, True])
def test_sites_are_in_order_and_the_result_is_eagers(dynamic):
    assert outcomes(run_fused(mixed, *qkv(QUERIES, KEYS), dynamic=dynamic).sites) == [True, "cdist", "cond", True]


def test_a_body_that_reads_a_dynamic_float():
    def program(q, k, v, scale):
        return torch.cond(q.sum() > 0, lambda: (q @ k.mT * scale).softmax(-1) @ v, lambda: -q)

    assert_declined(program, *qkv(QUERIES, KEYS), 0.5, because="inside torch.cond", dynamic=True)


def test_fuse_lists_them_in_an_exported_program():
    class Model(nn.Module):
        def forward(self, q, k, v):
            return flex_attention(mixed(q, k, v), k, v)

    args = qkv(QUERIES, KEYS)
    exported = torch.export.export(Model(), args).module()
    assert outcomes(fuseattn.fuse(exported, args)[1].sites) == [True, "cdist", "cond", True, True]
    with pytest.raises(fuseattn.DeclinedError, match="cdist"):
        fuseattn.fuse(exported, args, strict=True)


def test_the_log_lists_them(caplog):
    backend = mock.patch("fuseattn.integration.backend.compile_with_inductor", lambda graph, *_: graph)
    with backend, caplog.at_level(logging.INFO, "fuseattn"), torch.no_grad():
        torch.compile(LISTED["convolved scores"][0], backend="fuseattn")(*qkv(QUERIES, KEYS))
    assert "declined: the scores come from a convolution" in caplog.text


def test_each_call_of_a_nested_region_is_a_site():
    region = torch.compiler.nested_compile_region(attend)
    sites = sites_of(lambda q, k, v: region(region(q, k, v), k, v))
    assert [site.reason for site in sites] == ["it lies inside a nested_compile_region"] * 2


def test_only_the_forward_of_an_autograd_function_is_a_site():
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            ctx.save_for_backward(q, k)
            return attend(q, k, v)

        @staticmethod
        def backward(ctx, gradient):
            return None, None, scores(*ctx.saved_tensors).softmax(-1).mT @ gradient

    q, k, v = qkv(QUERIES, KEYS)
    (site,) = fuseattn.explain(lambda *args: Attention.apply(*args), q, k, v.requires_grad_()).sites
    assert "inside an autograd.Function" in site.reason


def jagged(*shape):
    return torch.nested.nested_tensor([torch.randn(length, *shape) for length in (3, 5)], layout=torch.jagged)


def jagged_layer(x):
    heads = PROJECTION(x).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)


JAGGED_LINE = f"{__file__}:{inspect.getsourcelines(jagged_layer)[1] + 2}"


def test_jagged_sdpa_in_a_graph():
    """As on a GPU, where torch has a kernel that Dynamo can trace."""
    with mock.patch.object(jagged_sdpa, "_select_sdp_backend", return_value=SDPBackend.FLASH_ATTENTION):
        sites = sites_of(lambda x, *args: (jagged_layer(x), attend(*args)), jagged(HEADS, SIZE), *qkv(QUERIES))
    assert [site.fused for site in sites] == [True, True] and sites[0].source == JAGGED_LINE


def test_jagged_sdpa_that_breaks_the_graph():
    x = jagged(HEADS, SIZE)
    assert [site.source for site in sites_of(lambda x: jagged_layer(jagged_layer(x)), x)] == [JAGGED_LINE] * 2
    with torch.no_grad():
        got = torch.compile(jagged_layer, backend=(backend := Recording()))(x)
        torch.testing.assert_close(got.values(), jagged_layer(x).values())
    assert [(site.reason, site.source) for site in backend.sites] == [("its tensors are nested (jagged)", JAGGED_LINE)]


def test_jagged_sdpa_with_no_graph_around_it():
    (site,) = sites_of(lambda x: F.scaled_dot_product_attention(x, x, x), jagged(HEADS, SIZE).transpose(1, 2))
    assert "jagged" in site.reason and site.source.startswith(__file__)


def test_a_softmax_of_jagged_scores():
    (site,) = sites_of(lambda x, k: (x @ k.T).softmax(-1) @ k, jagged(SIZE), torch.randn(KEYS, SIZE))
    assert "jagged" in site.reason


def test_the_work_is_linear_in_the_graph():
    def shapes_read(layers):
        def program(q, k, v):
            s = pairs(q, k).sum(-1)
            for _ in range(layers):  # each layer's weights reach the matmuls of all later ones
                s = s + s.softmax(-1)
                q = q + s @ v
            return q

        with mock.patch.object(Outline, "shape", autospec=True, side_effect=Outline.shape) as shape:
            assert len(sites_of(program)) == layers
        return shape.call_count

    with mock.patch("fuseattn.passes.listing.outline._MAX_SEARCH", 8):
        assert shapes_read(24) <= 2.3 * shapes_read(12)


def test_a_fault_in_the_listing_warns():
    with mock.patch.object(listing, "unmatched", side_effect=KeyError), pytest.warns(fuseattn.FallbackWarning):
        assert_declined(LISTED["stored scores"][0], *qkv(QUERIES, KEYS), because="the analysis failed")
