"""Sites that could be fused, and are not: by the user's wish, for want of kernels, or for want of a gain."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseattn
from caches import CACHES, over_cache
from dispatchers import changed
from forms import attend
from fuseattn.cost.gpus import GPUS
from fuseattn.integration.explain import survey
from support import Recording, assert_like_eager, qkv, scores


def operators_run(call, *args):
    call(*args)
    with torch.profiler.profile() as profile:
        result = call(*args)
    return result, [event.name for event in profile.events() if event.name.startswith("fuseattn::")]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross = Attention(), Attention()

    def forward(self, x):
        return self.cross(self.own(x))


class Attention(nn.Module):
    def forward(self, x):
        return attend(x, x.cos(), x.sin())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(11))

    def forward(self, x):
        return self.layers[10](self.layers[1](x))


@pytest.mark.parametrize(
    "exclude, left",
    [
        ("layers.1.own", ["layers.1.own"]),
        (["layers.1"], ["layers.1.own", "layers.1.cross"]),
        (("*.cross", "nothing"), ["layers.1.cross", "layers.10.cross"]),
        ("own", []),
    ],
)
def test_exclude_names_a_module_its_parent_or_a_pattern(exclude, left):
    model, x = Model(), qkv()[0]
    compiled = torch.compile(model, backend="fuseattn", options={"exclude": exclude, "strict": True})
    result, operators = operators_run(compiled, x)
    assert_like_eager(result, model, [x])
    assert len(operators) == 4 - len(left)
    _, report = fuseattn.fuse(torch.export.export(model, (x,)).module(), [x], exclude=exclude, strict=True)
    assert [site.module for site in report.sites if not site.fused] == left
    assert all(site.fused or site.reason.startswith("the exclude option names it") for site in report.sites)


def test_strict_spares_an_excluded_site_that_could_not_be_fused():
    class Returning(nn.Module):
        def forward(self, x):
            weights = scores(x, x).softmax(-1)
            return weights @ x, weights

    model, backend = Model(), Recording(exclude="layers.*.cross", strict=True)
    model.layers[10].cross = Returning()
    torch.compile(model, backend=backend)(qkv()[0])
    assert [site.fused for site in backend.sites] == [True, False] * 2


@pytest.mark.parametrize("exclude", [3, [Attention], None, Attention()])
def test_exclude_takes_only_names(exclude):
    with pytest.raises(TypeError, match="'exclude' takes a module's name or a list of names"):
        Recording(exclude=exclude)


def both_kinds(q, k, v):
    return F.scaled_dot_product_attention(attend(q, k, v), k, v, is_causal=True)


def test_with_no_kernels_sdpa_is_left_to_torch_and_the_report_says_so():
    args = qkv()
    result, operators = operators_run(torch.compile(both_kinds, backend="fuseattn", options={"strict": True}), *args)
    assert_like_eager(result, both_kinds, args)
    assert operators == ["fuseattn::attention"]
    report = fuseattn.explain(both_kinds, *args)
    assert [(site.fused, site.runs_as) for site in report.sites] == [(True, "torch_kernel"), (True, "sdpa")]
    assert all("this device runs torch's own attention" in " ".join(str(x).split()) for x in (report, report.sites[1]))
    on_meta = fuseattn.explain(both_kinds, *(x.to("meta") for x in args)).sites
    assert [(site.fused, site.runs_as) for site in on_meta] == [(True, None)] * 2


@pytest.mark.parametrize(
    "length, value_size, options, runs_as",
    [
        (2048, 16, {}, "sdpa"),
        (2048, 8, {}, "blocks"),
        (64, 8, {}, "sdpa"),
        (64, 16, {"batch_invariant": True}, "blocks"),
    ],
)
def test_sdpa_is_not_left_to_torch_where_that_breaks_a_promise(length, value_size, options, runs_as):
    backend = Recording(is_for_inductor=True, **options)
    torch.compile(lambda *args: F.scaled_dot_product_attention(*args), backend=backend)(
        *qkv(length, value_size=value_size)
    )
    assert [site.runs_as for site in backend.sites] == [runs_as]
    assert bool(backend.calls("attention")) == (runs_as == "blocks")


@pytest.mark.filterwarnings("ignore:.*Inductor failed.*was not declared")
def test_a_padding_mask_of_dynamic_length_compiles():
    def program(q, k, v, real):
        """As transformers builds the mask for a step of generation. Inductor 2.11 alone fails on it."""
        key = torch.arange(k.shape[2]).view(1, 1, 1, -1)
        mask = (key <= k.shape[2] - 1) & real[torch.arange(len(real)).view(-1, 1, 1, 1), key]
        return F.scaled_dot_product_attention(q, k, v, mask)

    q, k, v = qkv(1, 37)
    args = q, k, v, torch.arange(40).expand(len(q), -1) > 2
    assert_like_eager(torch.compile(program, backend="fuseattn", dynamic=True)(*args), program, args)


def test_sdpa_is_taken_over_where_inductor_fails_on_it():
    def fail_on_sdpa(graph):
        if any("scaled_dot_product" in str(node.target) for node in graph.nodes):
            raise RuntimeError("a.cpp:1:2: warning: unused\na.cpp:3:4: error: the cause\na.cpp:5:6: warning: unused")

    args, options = qkv(), {"post_grad_custom_post_pass": fail_on_sdpa}
    with pytest.warns(fuseattn.FallbackWarning, match=r"Inductor failed .*: error: the cause\)"):
        result, operators = operators_run(torch.compile(both_kinds, backend="fuseattn", options=options), *args)
    assert_like_eager(result, both_kinds, args)
    assert operators == ["fuseattn::attention"] * 2

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="the cause"):
        torch.compile(both_kinds, backend="fuseattn", options=options | {"take_over_sdpa": False})(*args)


def test_an_excluded_site_gets_inductors_own_pattern():
    class Plain(nn.Module):
        def forward(self, q, k, v):
            return torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(-1).matmul(v)

    model = nn.ModuleDict({"attention": Plain()})
    model.forward = lambda *args: model.attention(*args)
    compiled = torch.compile(model, backend="fuseattn", options={"exclude": "*attention"})
    compiled(*(args := qkv()))
    with torch.profiler.profile() as profile:
        assert_like_eager(compiled(*args), model, args)
    assert any("scaled_dot_product" in event.name for event in profile.events())


@pytest.mark.parametrize("program", [lambda *args: F.scaled_dot_product_attention(*args), attend])
@pytest.mark.parametrize("stored", [(1, 8), (32, 1)], ids=["beams", "heads"])
def test_keys_that_arrive_broadcast_fuse(program, stored):
    q, k = torch.randn(32, 8, 1, 64), torch.randn(*stored, 2048, 64).expand(32, 8, -1, -1)
    assert [site.reason for site in fuseattn.explain(program, q, k, k).sites] == [None]


def test_fuse_emits_the_operator_for_sdpa_too():
    program = type("Program", (nn.Module,), {"forward": lambda _, *args: both_kinds(*args)})()
    fused, report = fuseattn.fuse(torch.export.export(program, args := qkv()).module(), args)
    assert operators_run(fused, *args)[1] == ["fuseattn::attention"] * 2
    assert [site.runs_as for site in report.sites] == ["torch_kernel"] * 2


def test_where_kernels_run_sdpa_is_taken_over(launches):
    torch.compile(both_kinds, backend="fuseattn")(*qkv())
    assert len(launches) == 2
    assert [site.runs_as for site in fuseattn.explain(both_kinds, *qkv()).sites] == ["kernels"] * 2


def test_no_kernel_fits_is_a_reason_and_not_a_fault():
    backend, cramped = Recording(), replace(GPUS["L4"], shared_bytes=16 * 1024)
    with changed(gpu_of=lambda _: cramped, runs_kernels=lambda _: True):
        assert_like_eager(torch.compile(attend, backend=backend)(*(args := qkv(size=256))), attend, args)
    assert [site.reason for site in backend.sites] == ["no attention kernel fits the 16 KiB of shared memory of the L4"]


def pair_values(q, k, v, pair):
    weights = scores(q, k).softmax(-1)
    return weights @ v, torch.einsum("bhij,bijc->bhic", weights, pair)


def sites_of(program, *shapes, dtype=torch.bfloat16):
    return fuseattn.explain(program, *(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)).sites


@pytest.mark.parametrize("program", [pair_values, lambda *args: pair_values(*args)[1]], ids=["with a sibling", "alone"])
def test_values_that_differ_for_each_query_fuse_only_where_that_costs_nothing(program):
    large = sites_of(program, *[(1, 12, 384, 16)] * 3, (1, 384, 384, 128))
    assert not any(site.fused for site in large) and large[-1].reason.startswith("fusing would not gain")
    strict = torch.compile(program, backend="fuseattn", options={"strict": True})
    assert all(site.fused for site in sites_of(strict, *[(1, 12, 384, 16)] * 3, (1, 384, 384, 128)))
    assert all(site.fused for site in sites_of(program, *[(1, 2, 24, 16)] * 3, (1, 24, 24, 16)))


@pytest.mark.parametrize("queries, in_place", [(1, True), (64, True), (4096, False)])
def test_a_long_prefill_widens_an_8_bit_cache_once(queries, in_place):
    q, k, v = qkv(queries, 4096, batch=1, heads=32, kv_heads=8, size=128, dtype=torch.bfloat16)
    read, stored = CACHES["fp8_per_token"](k, v)
    (finding,) = survey(over_cache(read), (q, torch.tensor([4096]), *stored), {}, GPUS["H100"])
    assert all(finding.fusion.attention.spec.operands[1:]) == in_place
