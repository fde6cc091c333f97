import copy
import logging
import math
import threading
import types

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import fuseattn
from fuseattn import Report, Site
from support import Recording, qkv, scores


class Attention(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.breaks = breaks
        self.project = nn.Linear(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = scores(self.project(x), x).softmax(-1) @ x
        if self.breaks and x.sum().item() == math.inf:
            raise OverflowError
        return x


def stack(breaks=False):
    return nn.Sequential(*(Attention(breaks) for _ in range(3))).requires_grad_(False)


def test_a_site_says_where_it_is_and_what_it_saves():
    sites = fuseattn.explain(stack(), torch.randn(2, 300, 16)).sites
    assert [site.module for site in sites] == ["0", "1", "2"]
    file, line = sites[0].source.rsplit(":", 1)
    assert file == __file__ and int(line) == Attention.forward.__code__.co_firstlineno + 2
    assert all(site.fused and site.reason is None and site.hbm_bytes_after < site.hbm_bytes_before for site in sites)


def test_eager_moves_the_scores_four_times_and_the_kernel_never():
    q, k, v = torch.empty(3, 8192, 64, dtype=torch.float16)
    (site,) = fuseattn.explain(lambda q, k, v: (q @ k.T).softmax(-1) @ v, q, k, v).sites
    assert (site.hbm_bytes_before, site.hbm_bytes_after) == (4 * 8192**2 * 2 + 4 * q.nbytes, 4 * q.nbytes)


@pytest.mark.parametrize("queries, variant", [(1, "decode"), (4096, "prefill")])
def test_the_variant_follows_the_shape(queries, variant):
    args = qkv(queries, 4096, heads=8, size=64, dtype=torch.bfloat16)
    (site,) = fuseattn.explain(lambda q, k, v: scores(q, k).softmax(-1) @ v, *args).sites
    assert site.variant == variant


def test_every_execution_counts_across_graph_breaks():
    layer = Attention(breaks=True).requires_grad_(False)

    def twelve_times(x):
        for _ in range(12):
            x = layer(x)
        return x

    assert [site.fused for site in fuseattn.explain(twelve_times, torch.randn(2, 9, 16)).sites] == [True] * 12
    assert layer.calls == 0


@pytest.mark.parametrize("breaks", [False, True])
def test_nothing_is_changed(breaks):
    class Meddling(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.steps = stack(breaks), 0

        def forward(self, x, history, *, model):
            self.steps += 1
            self.layers[0].project.weight.mul_(2)
            history.append(x.add_(torch.rand(())) * model)
            return self.layers(x)

    model, x, history = Meddling(), torch.randn(2, 9, 16), []
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert len(fuseattn.explain(model, x, history, model=2).sites) == 3
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.steps, history) == (0, [])


def test_only_what_cannot_be_copied_is_shared():
    def step(model, x, first, second):
        first.count += second.count
        model[1].steps = 1
        return model(x)

    model, state = stack(breaks=True), types.SimpleNamespace(count=1, lock=threading.Lock())
    model[1].lock = state.lock
    assert len(fuseattn.explain(step, model, torch.randn(2, 9, 16), state, state).sites) == 3
    assert (model[0].calls, state.count, hasattr(model[1], "steps")) == (0, 1, False)


def test_a_training_step_leaves_no_gradients():
    model = Attention()
    (site,) = fuseattn.explain(lambda model, x: model(x).sum().backward(), model, torch.randn(2, 9, 16)).sites
    assert site.fused and model.project.weight.grad is None


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.forward])
def test_modules_have_their_full_names(breaks, entry):
    model = nn.Sequential(stack(breaks), stack(breaks))
    names = [site.module for site in fuseattn.explain(entry(model), torch.randn(2, 9, 16)).sites]
    assert names == [f"{outer}.{inner}" for outer in range(2) for inner in range(3)]


def test_many_reports_leave_room_for_a_real_compile():
    model = Attention(breaks=True).requires_grad_(False)
    for length in range(2, 12):
        assert len(fuseattn.explain(model, torch.randn(2, length, 16)).sites) == 1
    backend = Recording()
    torch.compile(model, backend=backend)(torch.randn(2, 20, 16))
    assert len(backend.calls("attention")) == 1


def test_a_compiled_model_or_one_without_weights():
    with torch.device("meta"):
        model, x = stack(), torch.empty(2, 9, 16)
    assert [site.fused for site in fuseattn.explain(torch.compile(model), x).sites] == [True] * 3


def test_a_declined_site_saves_nothing():
    (site,) = fuseattn.explain(lambda x: (x @ x.mT).softmax(-1).square() @ x, torch.randn(2, 9, 16)).sites
    assert (site.fused, site.variant) == (False, None)
    assert site.hbm_bytes_after == site.hbm_bytes_before > 0


def test_bad_input():
    with pytest.raises(TypeError, match="takes a model or a function, not str"):
        fuseattn.explain("gpt2")
    with pytest.raises(RuntimeError, match=r"16"):
        fuseattn.explain(stack(), torch.randn(2, 9, 5))


def test_the_printed_report():
    fused = [Site(True, "prefill", None, None, f"layers.{n}.attn", "/src/model.py:12", 5e8, 4e6) for n in range(3)]
    declined = Site(False, None, "the weights are returned", "drop them", "pool\x1b[31m", "/src/pool.py:7", 900, 900)
    assert_expected_inline(
        str(Report([*fused, declined])),
        """\
fuseattn fused 3 of 4 attention sites.

layers.*.attn (3 sites)
  at model.py:12
  fused as prefill: 1.5 GB -> 12 MB (125.0x less)

pool\\x1b[31m
  at pool.py:7
  declined: the weights are returned
  hint: drop them

HBM traffic, eager operator by operator -> now: 1.5 GB -> 12 MB (125.0x less)""",
    )
    assert str(fuseattn.explain(nn.ReLU(), torch.ones(3))) == "fuseattn found no attention."


def test_a_module_in_a_closure_has_its_own_names():
    layers = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)).eval()
    with torch.no_grad():
        (site,) = fuseattn.explain(lambda x: layers(x), torch.randn(2, 9, 16)).sites
    assert site.module.startswith("0")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x):
        return self.layers(x)


def in_place(model, **settings):
    model.compile(**settings)
    return model


@pytest.mark.parametrize(
    "compile", [torch.compile, in_place, lambda model, **settings: torch.compile(model.forward, **settings)]
)
def test_a_compiled_model_brings_its_options(compile, without_inductor, caplog):
    options = {"exclude": "layers.1", "variant": "decode", "strict": True, "mode": "reduce-overhead"}
    compiled, x = compile(Model(), backend="fuseattn", options=options), torch.randn(2, 300, 16)
    sites = fuseattn.explain(compiled, x).sites
    assert [site.variant for site in sites] == ["decode", None, "decode"] and "exclude" in sites[1].reason
    with caplog.at_level(logging.INFO, "fuseattn"):
        compiled(x)
    assert [record.getMessage() for record in caplog.records if record.name == "fuseattn"] == [*map(str, sites)]


def test_the_installed_options_count_unless_the_backend_is_named():
    def fused(model):
        return [site.fused for site in fuseattn.explain(model, torch.randn(2, 9, 16)).sites]

    model = stack()
    with fuseattn.install(exclude="0"):
        assert fused(model) == fused(torch.compile(model)) == [False, True, True]
        assert fused(torch.compile(model, backend="fuseattn")) == [True] * 3


def test_a_models_keywords_are_never_options():
    def program(x, *, options, exclude, strict):
        return scores(x * options, x + exclude).softmax(-1) @ (x * strict)

    compiled = torch.compile(program, backend="fuseattn", options={"variant": "decode"})
    (site,) = fuseattn.explain(compiled, torch.randn(2, 300, 16), options=2, exclude=3, strict=4).sites
    assert site.variant == "decode"


def test_strict_lists_what_a_compile_would_raise_for_and_a_bad_option_raises():
    def explained(**options):
        compiled = torch.compile(lambda x: (x @ x.mT).softmax(-2) @ x, backend="fuseattn", options=options)
        return fuseattn.explain(compiled, torch.randn(2, 9, 16)).sites

    assert [site.fused for site in explained(strict=True)] == [False]
    with pytest.raises(ValueError, match="did you mean 'strict'"):
        explained(strikt=True)


def test_constants_that_are_made_on_the_meta_device():
    def program(q, k, v):
        at, hidden = torch.arange(512, device=q.device), torch.tensor(-math.inf, device=q.device)
        return torch.where(at <= at[:, None], q @ k.mT / torch.tensor(8.0, device=q.device), hidden).softmax(-1) @ v

    (site,) = fuseattn.explain(program, *qkv(512, device="meta")).sites
    assert (site.mask, site.score) == ("key <= query", "dot * 0.125")


def test_a_transformers_model_on_the_meta_device():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, attn_implementation="eager"))
    with torch.no_grad():
        (site,) = fuseattn.explain(model, torch.zeros(1, 512, dtype=torch.long, device="meta")).sites
    assert (site.fused, site.mask) == (True, "key <= query")


@pytest.mark.parametrize("axis", [1, 2], ids=["heads", "sequence"])
def test_later_dtensors_keep_the_users_own_mesh(axis, request):
    """With a copy of it in a result, torch 2.14 cannot compile the backward pass, under any backend."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def program(q, k, v):
        return scores(q, k).softmax(-1) @ v * 3

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh = init_device_mesh("cpu", (4,))
    args = [DTensor.from_local(x, mesh, [Shard(axis)]).requires_grad_() for x in qkv(16, batch=1, heads=4)]
    assert fuseattn.explain(program, *args).sites[0].fused
    assert program(*args).device_mesh is mesh
